"""Passes a state's contents on to the next state, so that the user always has a whole one."""

from collections.abc import Callable

from .._base.modes import step_modes
from .._state.packed import PackedState
from .._state.train_state import TrainState


class Donation:
    """One call of the step.

    A donated state is spent from its first write on. If the call fails after that, or a Ctrl-C that was held back is
    delivered, the user has no new state. So the old one is filled again, with the contents of the last whole update.
    """

    def __init__(self, state: TrainState, donate: bool) -> None:
        self.state, self.donate = state, donate
        self._is_spent, self._is_whole = False, True
        self._first: PackedState | None = None

    def begin(self, packed: PackedState) -> None:
        self._first = self.packed = packed

    def write(self, update: Callable[[], PackedState]) -> PackedState:
        if self.donate:
            self._is_spent, self._is_whole = True, False
            self.state._hold(self.state._layout, None)
        self.packed = update()
        self._is_whole = True
        return self.packed

    def finish(self) -> TrainState:
        self.write(self._close)
        new = TrainState._of(self.packed)
        if self.donate:
            self.state._set_successor(new)
        return new

    def rescue(self, error: BaseException) -> None:
        if self._is_spent and self._is_whole:
            with step_modes():
                self.state._hold(self.packed.layout, self._close())
            error.add_note("The donated state is usable: it now holds the updates that this step completed.")

    def _close(self) -> PackedState:
        if first := self._first:
            self.packed = self.packed.replace(calls=first.calls + 1).safe_to_return(first, spent=self.donate)
            self._first = None
        return self.packed
