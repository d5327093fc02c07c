"""`Loss(every=)`: which losses sit out a step, and a warning for one that always does."""

import torch
from torch import Tensor

from .._base.errors import warn
from .._grad.objective import LossSpec
from .._optim_core.controls import Controls
from .._state.layout import LossKey

_MOST_PERIODS = 3


def resting(losses: tuple[LossSpec, ...], calls: int | Tensor) -> tuple[LossKey, ...]:
    """The keys of the losses whose period makes them sit out at the step with this number."""
    numbers = [calls] if isinstance(calls, int) else torch.func.debug_unwrap(calls).flatten().tolist()
    found = {tuple(loss.key for loss in losses if number % loss.every) for number in numbers}
    if len(found) > 1:
        raise ValueError(
            f"The members of this stack are at the steps {sorted(set(numbers))}, so a Loss with every= would run for "
            "only some of them. Stack states that have taken the same number of steps."
        )
    return found.pop()


class PeriodWatch:
    """Where calls take turns, a loss's partition may be active only at the steps that its period passes over."""

    def __init__(self, losses: tuple[LossSpec, ...]) -> None:
        self.losses = [loss for loss in losses if loss.every > 1]
        self._missed: dict[LossKey, set[int]] = {loss.key: set() for loss in self.losses}

    def observe(self, step: int, controls: Controls) -> None:
        for loss in self.losses:
            missed, most = self._missed[loss.key], _MOST_PERIODS * loss.every
            if controls.toggles.keys().isdisjoint(loss.partitions) or len(missed) > most:
                continue
            missed.add(step)
            if loss.key not in controls.resting:
                missed.clear()
            if len(missed) > most:
                warn(
                    f"{loss} has sat out its last {len(missed)} turns: it is never active when state.step is a "
                    f"multiple of every={loss.every}. state.step counts every call of a step and of update. Leave "
                    "every= out, and switch the loss with active=."
                )
