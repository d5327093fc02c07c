"""The parts of a `Microbatches`, drawn from their source as late as is safe."""

import operator
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from torch import Tensor

from .._base import internals
from .._base.containers import tensors_in
from .._base.errors import warn
from .._base.interrupts import interruptible
from .._base.modes import CallerModes
from .callers import is_collected

_END: Any = object()


class _Latest(threading.local):
    parts: "Parts | None" = None
    """The last parts that this thread made, while some of them are still to be drawn."""


_latest = _Latest()


class Parts:
    """The first part is drawn at once, so that an empty source is an error where the user can see it.

    The others are drawn in the modes of that moment. `caller` is the frame that makes the `owner`. Without one, or if
    the owner is made ahead of its use, all are drawn at once: their source may be a loop's variable or iterator.
    """

    def __init__(
        self, source: Iterable[Any], check: Callable[[Any], None], owner: object, caller: types.FrameType | None = None
    ) -> None:
        self._check, self._drawn, self._fault = check, deque[Any](), ""
        self.expected = operator.length_hint(source)
        """How many parts the source says that it has, or 0."""
        self.is_temporary = False
        """Whether only the running step holds the `Microbatches`, so that a used part can be freed."""
        self._source: Iterator[Any] | None = None
        if isinstance(source, Collection):
            self._drawn.extend(source)
            deque(map(check, self._drawn), 0)
        else:
            self._owner, self._site = weakref.ref(owner), caller and (caller.f_code, caller.f_lasti)
            is_ahead = self._finish_earlier() or not caller or is_collected(caller)
            self._modes, self._source, self._last = CallerModes.now(), iter(source), list[tuple[Tensor, int]]()
            self._draw(everything=is_ahead)
            _latest.parts = self if self._source else None
        if not self._drawn:
            raise ValueError("Microbatches needs at least one batch.")

    @property
    def is_pending(self) -> bool:
        return self._source is not None

    def all(self) -> tuple[Any, ...]:
        self._draw(everything=True)
        self._check_whole()
        return tuple(self._drawn)

    def stream(self) -> Iterator[Any]:
        """Each part in turn. The next is drawn only when it is asked for."""
        self._check_whole()
        position = 0
        while position < len(self._drawn) or self._draw():
            if self.is_temporary:
                self._fault, self._last = "has been used up", []
            yield self._drawn.popleft() if self.is_temporary else self._drawn[position]
            position += not self.is_temporary

    def _finish_earlier(self) -> bool:
        """Draw the rest of the last object, which may share an iterator. Returns whether this line made it too."""
        if (earlier := _latest.parts) is None:
            return False
        is_ahead, code = (
            earlier._site == self._site and earlier._owner() is not None,
            getattr(earlier._source, "gi_code", None),
        )
        if is_ahead and (code is None or code.co_name == "<genexpr>"):
            warn(
                "This line has made another Microbatches before the last one was used, whose remaining parts are drawn "
                "only now. If they depend on a loop's variable or iterator, they have changed. Give each a list."
            )
        earlier._draw(everything=True)
        return is_ahead

    def _draw(self, everything: bool = False) -> bool:
        """Returns whether there was another part. A source that stops inside a mode's `with` is run to its end."""
        if self._source is None:
            return False
        source, self._source, count = self._source, None, len(self._drawn)
        fault, self._fault = self._fault, "has failed"  # after an error, the parts so far must not pass for the batch
        _latest.parts = None if _latest.parts is self else _latest.parts
        with self._modes.entered():
            while (part := interruptible(next, source, _END)) is not _END:
                self._check(part)
                if any(internals.writes(tensor) != writes for tensor, writes in self._last):
                    fault = "overwrites each part with the next"
                self._last = [(tensor, internals.writes(tensor)) for tensor in tensors_in(part)]
                self._drawn.append(part)
                if not everything and CallerModes.now() == self._modes:
                    self._source = source
                    break
        self._fault = fault
        if len(self._drawn) > count + 1:
            self._check_whole(may_be_used=True)
        return len(self._drawn) > count

    def _check_whole(self, may_be_used: bool = False) -> None:
        if self._fault and not (may_be_used and self._fault == "has been used up"):
            raise RuntimeError(
                f"All the parts of these Microbatches are needed, but they come from an iterator that {self._fault}. "
                "Make them from a list of separate tensors."
            )
