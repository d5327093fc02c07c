"""Passes a state's contents on to the next state, so that the user always has a whole one."""

from collections.abc import Callable

from .._state.contents import Contents
from .._state.train_state import TrainState
from .._tensors import own_modes


class Handover:
    """One call of the step.

    A donated state is spent from its first write on. If the call fails after that, or a Ctrl-C that was held back is
    delivered, the user has no new state. So the old one is filled again, with the contents of the last whole update.
    """

    def __init__(self, state: TrainState, donate: bool) -> None:
        self.state, self.donate = state, donate
        self._is_spent, self._is_whole = False, True
        self._first: Contents | None = None

    def begin(self, contents: Contents) -> None:
        self._first = self.contents = contents

    def write(self, update: Callable[[], Contents]) -> Contents:
        if self.donate:
            self._is_spent, self._is_whole = True, False
            self.state._hold(self.state._layout, None)
        self.contents = update()
        self._is_whole = True
        return self.contents

    def finish(self) -> TrainState:
        self.write(self._close)
        new = TrainState._of(self.contents)
        if self.donate:
            self.state._bequeath(new)
        return new

    def rescue(self, error: BaseException) -> None:
        if self._is_spent and self._is_whole:
            with own_modes():
                self.state._hold(self.contents.layout, self._close())
            error.add_note("The donated state is usable: it now holds the updates that this step completed.")

    def _close(self) -> Contents:
        if first := self._first:
            self.contents = self.contents.but(calls=first.calls + 1).separated(first, spent=self.donate)
            self._first = None
        return self.contents
