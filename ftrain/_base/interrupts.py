"""Holds Ctrl-C back while the step is between two whole states, or is putting something back."""

import _signal as signal  # type: ignore[import-not-found]  # the public wrappers take 25 times as long
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class _Shield(threading.local):
    """Python handles signals in the main thread alone, so only that thread's shield is ever raised."""

    handler: Callable[[int, FrameType | None], Any] | None = None
    holding = False
    pending = False

    def receive(self, number: int, frame: FrameType | None) -> None:
        self.pending = True
        if not self.holding:
            self.deliver(self.handler, frame)

    def deliver(self, handler: Callable[[int, FrameType | None], Any] | None, frame: FrameType | None = None) -> None:
        if self.pending and handler:
            self.pending = False
            handler(signal.SIGINT, frame)


_shield = _Shield()


@contextmanager
def defer_sigint() -> Iterator[None]:
    """Deliver a Ctrl-C at the end of the block, or at the next `interruptible` block inside it."""
    handler = signal.getsignal(signal.SIGINT)
    if _shield.handler or not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        _shield.handler, _shield.holding = handler, True
        signal.signal(signal.SIGINT, _shield.receive)
        yield
    finally:
        try:
            signal.signal(signal.SIGINT, handler)
        finally:
            _shield.handler = None
        _shield.deliver(handler)


@contextmanager
def uninterruptible() -> Iterator[None]:
    """Hold a Ctrl-C back again, for a block inside an `interruptible` call."""
    holding, _shield.holding = _shield.holding, True
    try:
        yield
    finally:
        _shield.holding = holding
    if not holding:
        _shield.deliver(_shield.handler)


def interruptible(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call something that may take long and is safe to abandon: the loss, its backward pass, a compiler."""
    holding = _shield.holding
    try:
        _shield.holding = False
        _shield.deliver(_shield.handler)
        return function(*args, **kwargs)
    finally:
        _shield.holding = holding
