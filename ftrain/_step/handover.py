"""Passes a state's contents on to the next state, so that the user always has a whole one."""

from collections.abc import Callable
from dataclasses import replace
from types import TracebackType
from typing import Self

from .._state.contents import Contents
from .._state.train_state import TrainState
from .._tensors import own_modes


class Handover:
    """A context around one call of the step.

    A donated state is spent from its first write on. If the call fails after that, or a Ctrl-C that was held back is
    delivered, the user has no new state. So the old one is filled again, with the contents of the last whole update.
    """

    def __init__(self, state: TrainState, donate: bool) -> None:
        self.state, self.donate = state, donate
        self.is_spent = False
        self.is_whole = True

    def __enter__(self) -> Self:
        return self

    def begin(self, contents: Contents) -> None:
        self.first = self.contents = contents

    def write(self, update: Callable[[], Contents]) -> None:
        if self.donate:
            self.is_spent, self.is_whole = True, False
            self.state._hold(self.state._layout, None)
        self.contents = update()
        self.is_whole = True

    def finish(self) -> TrainState:
        self.write(lambda: self.contents)
        return TrainState._of(self._next())

    def _next(self) -> Contents:
        return replace(self.contents, calls=self.first.calls + 1).separated(self.first, spent=self.donate)

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None and self.is_spent and self.is_whole:
            with own_modes():
                self.state._hold(self.contents.layout, self._next())
            error.add_note("The donated state is usable: it now holds the updates that this step completed.")
