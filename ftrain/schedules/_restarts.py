"""Cosine decay with warm restarts."""

import math
from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from ._arguments import non_negative, positive, settle, whole
from ._ramps import SHAPES, blend, progress
from ._schedule import Schedule, wide


@dataclass(frozen=True)
class cosine_restarts(Schedule):
    """`cosine(start, end, steps)`, restarted indefinitely. At `t` updates into cycle `n`, both from 0:

        length = steps * stretch**n
        value = end + (start - end) * factor**n * (1 + cos(pi * t / length)) / 2

    It is `CosineAnnealingWarmRestarts`, with `steps` for `T_0` and `stretch` for `T_mult`.

    Examples:
        >>> schedules.cosine_restarts(1.0, 0.0, 2, stretch=2)(torch.arange(7)).round(decimals=2).tolist()
        [1.0, 0.5, 1.0, 0.85, 0.5, 0.15, 1.0]
    """

    start: float
    end: float
    steps: int
    _: KW_ONLY
    stretch: int = 1
    factor: float = 1.0

    def __post_init__(self) -> None:
        settle(self, start=non_negative, end=non_negative, steps=whole(1), stretch=whole(1), factor=positive)
        if self.factor > 1:
            raise ValueError(
                f"cosine_restarts's factor must be at most 1, not {self.factor}: the cycles would grow without bound. "
                "To make each cycle longer, pass stretch=."
            )

    def _at(self, count: Tensor) -> Tensor:
        if self.stretch == 1:
            cycle, fraction = wide(count // self.steps), progress(wide(count % self.steps), self.steps)
        else:
            time = wide(count)
            # The logarithm may round either way at a restart, so find the nearest restart and compare counts.
            nearest = ((time / self.steps * (self.stretch - 1)).log1p() / math.log(self.stretch)).round()
            cycle = nearest - wide(time < self._cycle_start(nearest))
            fraction = progress(time - self._cycle_start(cycle), self.steps * self.stretch**cycle)
        return blend(self.start, self.end, self.factor**cycle * SHAPES["cosine"](fraction))

    def _cycle_start(self, cycle: Tensor) -> Tensor:
        return self.steps * ((self.stretch**cycle - 1) / (self.stretch - 1)).round()
