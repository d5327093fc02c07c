"""Ramps: from one value to another in a given number of updates."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from ._arguments import non_negative, positive, settle, whole
from ._schedule import Schedule, wide

Shape: TypeAlias = Literal["linear", "cosine", "1-sqrt"]

SHAPES: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda p: 1 - p,
    "cosine": lambda p: (1 + (math.pi * p).cos()) / 2,
    "1-sqrt": lambda p: 1 - p.sqrt(),
}
"""For each ramp shape, the weight of the start value at the progress `p`, from 1 down to 0."""


def progress(elapsed: Tensor, length: float | Tensor) -> Tensor:
    """`elapsed / length`, clamped to [0, 1]. The end is exactly 1, although a GPU's `49 * (1 / 49)` is not."""
    return torch.where(elapsed >= length, 1.0, (elapsed / length).clamp(0, 1))


def blend(start: float, end: float, weight: Tensor) -> Tensor:
    """Interpolate from `start` at `weight=1` to `end` at `weight=0`, exactly at both ends and with no overshoot."""
    return (start * weight + end * (1 - weight)).clamp(min(start, end), max(start, end))


@dataclass(frozen=True)
class _Ramp(Schedule):
    start: float
    end: float
    steps: int

    def __post_init__(self) -> None:
        settle(self, start=non_negative, end=non_negative, steps=whole(1))

    def _progress(self, count: Tensor) -> Tensor:
        return progress(wide(count), self.steps)


@dataclass(frozen=True)
class linear(_Ramp):
    """A straight line from `start` to `end`, which it reaches at the count `steps` and then holds:

        p = min(count / steps, 1)
        value = end + (start - end) * (1 - p)

    Examples:
        >>> schedules.linear(1.0, 0.0, 4)(torch.arange(6)).tolist()
        [1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
    """

    def _at(self, count: Tensor) -> Tensor:
        return blend(self.start, self.end, SHAPES["linear"](self._progress(count)))


@dataclass(frozen=True)
class cosine(_Ramp):
    """Half a cosine wave from `start` to `end`, which it reaches at the count `steps` and then holds:

        p = min(count / steps, 1)
        value = end + (start - end) * (1 + cos(pi * p)) / 2

    Examples:
        >>> schedules.cosine(1.0, 0.0, 3)(torch.arange(5)).round(decimals=6).tolist()
        [1.0, 0.75, 0.25, 0.0, 0.0]
    """

    def _at(self, count: Tensor) -> Tensor:
        return blend(self.start, self.end, SHAPES["cosine"](self._progress(count)))


@dataclass(frozen=True)
class polynomial(_Ramp):
    """A power curve from `start` to `end`, which it reaches at the count `steps` and then holds:

        p = min(count / steps, 1)
        value = end + (start - end) * (1 - p)**power

    Examples:
        >>> schedules.polynomial(1.0, 0.0, 4, power=2)(torch.arange(6)).tolist()
        [1.0, 0.5625, 0.25, 0.0625, 0.0, 0.0]
    """

    power: float

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, power=positive)

    def _at(self, count: Tensor) -> Tensor:
        return blend(self.start, self.end, (1 - self._progress(count)) ** self.power)
