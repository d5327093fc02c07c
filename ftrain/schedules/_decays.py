"""Decays that need no length fixed in advance."""

from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from ._arguments import flag, non_negative, optional, positive, settle, whole
from ._schedule import Schedule, wide


@dataclass(frozen=True)
class exponential(Schedule):
    """`start`, multiplied by `factor` once in `every` updates. It stops at `end`, which a growing one must have:

        value = start * factor**(count / every)        # with staircase, count // every

    Examples:
        >>> schedules.exponential(1.0, 0.5, every=2, staircase=True, end=0.2)(torch.arange(8)).tolist()
        [1.0, 1.0, 0.5, 0.5, 0.25, 0.25, 0.2, 0.2]
    """

    start: float
    factor: float
    _: KW_ONLY
    every: int = 1
    staircase: bool = False
    end: float | None = None

    def __post_init__(self) -> None:
        settle(self, start=positive, factor=positive, every=whole(1), staircase=flag, end=optional(non_negative))
        if self.end is None and self.factor > 1:
            raise ValueError(
                f"exponential's factor {self.factor} is above 1, so the value would grow until it overflows. "
                "Pass end= to cap it, or a factor below 1 to decay."
            )
        if self.end is not None and (self.end < self.start if self.factor > 1 else self.end > self.start):
            raise ValueError(
                f"exponential's end {self.end} is never reached from {self.start} with the factor {self.factor}. "
                "Use a factor below 1 to fall to the end, or one above 1 to rise to it."
            )

    def _at(self, count: Tensor) -> Tensor:
        periods = wide(count // self.every) if self.staircase else wide(count) / self.every
        value = self.start * self.factor**periods
        if self.end is None:
            return value
        return value.clamp(max=self.end) if self.factor > 1 else value.clamp(min=self.end)


@dataclass(frozen=True)
class inverse_sqrt(Schedule):
    """A decay from `start` with the inverse square root of time:

        value = start / sqrt(1 + count / timescale)

    `warmup(inverse_sqrt(peak, n), n)` is the Transformer's schedule, `peak * min(count / n, sqrt(n / count))`.

    Examples:
        >>> schedules.inverse_sqrt(1.0, 100)(torch.tensor([0, 300, 1500])).tolist()
        [1.0, 0.5, 0.25]
    """

    start: float
    timescale: float

    def __post_init__(self) -> None:
        settle(self, start=non_negative, timescale=positive)

    def _at(self, count: Tensor) -> Tensor:
        return self.start / (1 + wide(count) / self.timescale).sqrt()
