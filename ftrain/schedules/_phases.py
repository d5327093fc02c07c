"""Schedules for a whole run, which rise to a peak and come down again."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise

import torch
from torch import Tensor

from ._arguments import flag, non_negative, one_of, optional, positive, settle, whole
from ._ramps import SHAPES, Shape, blend, progress
from ._schedule import Schedule, filled, wide


@dataclass(frozen=True)
class one_cycle(Schedule):
    """`OneCycleLR`: ramps of the given `shape` through these points, and then constant at `end`:

        count       0        warmup_fraction * steps - 1        steps - 1
        value       start    peak                               end

    `start` defaults to `peak / 25`, and `end` to `start / 1e4`. With `three_phase` the value returns to `start` as fast
    as it rose, then goes to `end`. `OneCycleLR`'s momentum is `one_cycle(0.85, steps, start=0.95, end=0.95)`.

    Examples:
        >>> schedule = schedules.one_cycle(1.0, 7, start=0.5, end=0.0, warmup_fraction=3 / 7, shape="linear")
        >>> schedule(torch.arange(8)).tolist()
        [0.5, 0.75, 1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
    """

    peak: float
    steps: int
    _: KW_ONLY
    start: float | None = None
    end: float | None = None
    warmup_fraction: float = 0.3
    shape: Shape = "cosine"
    three_phase: bool = False

    def __post_init__(self) -> None:
        settle(self, peak=non_negative, steps=whole(1), start=optional(non_negative), end=optional(non_negative))
        settle(self, warmup_fraction=positive, shape=one_of(SHAPES), three_phase=flag)
        counts = [count for count, _ in self._points()]
        given = f"one_cycle's warmup_fraction {self.warmup_fraction} of {self.steps} steps"
        if counts[1] <= 0:
            raise ValueError(f"{given} leaves no time to rise. Raise either until their product is above 1.")
        if counts[-1] <= counts[-2]:
            most = "at most 0.5 with three_phase" if self.three_phase else "below 1"
            raise ValueError(f"{given} leaves no time to reach the end. Keep it {most}.")

    def _points(self) -> list[tuple[float, float]]:
        start = self.peak / 25 if self.start is None else self.start
        end = start / 1e4 if self.end is None else self.end
        top = self.warmup_fraction * self.steps - 1
        back = [(2 * top, start)] if self.three_phase else []
        return [(0, start), (top, self.peak), *back, (self.steps - 1, end)]

    def _at(self, count: Tensor) -> Tensor:
        points = self._points()
        return _interpolate(count, points, [self.shape] * (len(points) - 1))


@dataclass(frozen=True)
class warmup_stable_decay(Schedule):
    """A linear warm-up, a stretch at `peak`, a decay of the given `shape`, and then constant at `end`:

        count       0        warmup_steps        steps - decay_steps        steps
        value       start    peak                peak                       end

    Examples:
        >>> schedule = schedules.warmup_stable_decay(1.0, 8, warmup_steps=2, decay_steps=4, shape="linear")
        >>> schedule(torch.arange(10)).tolist()
        [0.0, 0.5, 1.0, 1.0, 1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
    """

    peak: float
    steps: int
    _: KW_ONLY
    warmup_steps: int
    decay_steps: int
    start: float = 0.0
    end: float = 0.0
    shape: Shape = "cosine"

    def __post_init__(self) -> None:
        settle(self, peak=non_negative, steps=whole(1), warmup_steps=whole(0), decay_steps=whole(0))
        settle(self, start=non_negative, end=non_negative, shape=one_of(SHAPES))
        if self.warmup_steps + self.decay_steps > self.steps:
            raise ValueError(
                f"warmup_stable_decay's warmup_steps ({self.warmup_steps}) and decay_steps ({self.decay_steps}) don't "
                f"fit in its {self.steps} steps. Shorten them, or raise steps, which is the length of the whole run."
            )

    def _at(self, count: Tensor) -> Tensor:
        counts = (0, self.warmup_steps, self.steps - self.decay_steps, self.steps)
        values = (self.start, self.peak, self.peak, self.end)
        return _interpolate(count, list(zip(counts, values)), ("linear", "linear", self.shape))


def _interpolate(count: Tensor, points: Sequence[tuple[float, float]], shapes: Sequence[Shape]) -> Tensor:
    """Interpolate between (count, value) points. If two points have the same count, the later one wins."""
    time, value = wide(count), filled(count, points[0][1])
    for ((first, start), (last, end)), shape in zip(pairwise(points), shapes):
        ramp = blend(start, end, SHAPES[shape](progress(time - first, last - first)))
        value = torch.where(time >= first, ramp, value)
    return value
