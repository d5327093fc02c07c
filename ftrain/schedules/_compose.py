"""Schedules composed of numbers, other schedules and the user's functions."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from numbers import Real
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._base.errors import describe
from .._base.numbers import is_number
from .._base.tensors import to_device_async, widest
from ._arguments import each, non_negative, settle, whole
from ._ramps import progress
from ._schedule import Schedule, filled, wide

ScheduleLike: TypeAlias = float | Callable[[Tensor], float | Tensor]


@dataclass(frozen=True)
class warmup(Schedule):
    """A straight line from `start` to the first value of `schedule`, which begins once those `steps` are over:

        value = start + (schedule(0) - start) * count / steps        # while count < steps
        value = schedule(count - steps)                              # from then on

    `schedule` is a schedule, a number, or any function of the count.

    Examples:
        >>> schedules.warmup(schedules.linear(1.0, 0.0, 4), 2)(torch.arange(8)).tolist()
        [0.0, 0.5, 1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
    """

    schedule: ScheduleLike
    steps: int
    _: KW_ONLY
    start: float = 0.0

    def __post_init__(self) -> None:
        settle(self, schedule=_check_schedule, steps=whole(0), start=non_negative)

    def _at(self, count: Tensor) -> Tensor:
        target = _evaluate(self.schedule, (count - self.steps).clamp(min=0))
        return torch.lerp(filled(count, self.start), target, progress(wide(count), self.steps))


@dataclass(frozen=True)
class join(Schedule):
    """Schedules one after another. At each of the `boundaries` the next takes over, and counts from 0:

        value = schedules[i](count - boundaries[i - 1])        # where boundaries[i - 1] <= count < boundaries[i]

    Each entry is a schedule, a number, or any function of the count. All are called at every update, each with the
    count clamped to its span.

    Examples:
        >>> schedules.join([1.0, schedules.linear(0.5, 0.0, 2)], [3])(torch.arange(7)).tolist()
        [1.0, 1.0, 1.0, 0.5, 0.25, 0.0, 0.0]
    """

    schedules: Sequence[ScheduleLike]
    boundaries: Sequence[int]

    def __post_init__(self) -> None:
        settle(self, schedules=each(_check_schedule), boundaries=each(whole(1)))
        _check_boundaries("join", "schedules", len(self.schedules), self.boundaries)

    def _at(self, count: Tensor) -> Tensor:
        return _evaluate_joined(self.schedules, self.boundaries, count)


@dataclass(frozen=True)
class piecewise(Schedule):
    """Constant `values`, one after another. At each of the `boundaries` the next takes over:

        value = values[i]        # where boundaries[i - 1] <= count < boundaries[i]

    Examples:
        >>> schedules.piecewise([1.0, 0.1, 0.01], [2, 3])(torch.arange(5)).tolist()
        [1.0, 1.0, 0.1, 0.01, 0.01]
    """

    values: Sequence[float]
    boundaries: Sequence[int]

    def __post_init__(self) -> None:
        settle(self, values=each(non_negative), boundaries=each(whole(1)))
        _check_boundaries("piecewise", "values", len(self.values), self.boundaries)

    def _at(self, count: Tensor) -> Tensor:
        return _evaluate_joined(self.values, self.boundaries, count)


def _check_schedule(value: Any, label: str) -> ScheduleLike:
    if isinstance(value, type) and issubclass(value, Schedule):
        raise TypeError(f"{label} is the class {value.__name__}. Build a schedule from it: {value.__name__}(...).")
    if callable(value):
        return value
    if not isinstance(value, Real):
        remedy = " For a tensor, pass `lambda count: tensor`." if isinstance(value, Tensor) else ""
        raise TypeError(
            f"{label} must be a schedule, a number or a function of the count, not {describe(value)}.{remedy}"
        )
    return non_negative(value, label)


def _check_boundaries(owner: str, noun: str, length: int, boundaries: Sequence[int]) -> None:
    if length != len(boundaries) + 1:
        raise ValueError(
            f"{owner}'s {noun} must be one more than its boundaries, but they are {length} and {len(boundaries)}. "
            f"Give at least one of the {noun}, and for each after the first the count at which it takes over."
        )
    if any(first >= second for first, second in pairwise(boundaries)):
        raise ValueError(
            f"{owner}'s boundaries must increase, but are {boundaries}. "
            "Give counts from the start of the run, not the length of each part."
        )


def _evaluate_joined(schedules: Sequence[ScheduleLike], boundaries: Sequence[int], count: Tensor) -> Tensor:
    """The value of whichever schedule is active at `count`, selected on the device."""
    value = filled(count, 0.0)
    for schedule, first, stop in zip(schedules, (0, *boundaries), (*boundaries, None)):
        if callable(schedule):
            candidate = _evaluate(schedule, (count - first).clamp(0, None if stop is None else stop - first - 1))
            value = torch.where(count >= first, candidate, value)
        else:
            value = torch.where(count >= first, schedule, value)
    return value


def _evaluate(schedule: ScheduleLike, count: Tensor) -> Tensor:
    """Evaluate a schedule, a number or a user's function at `count`."""
    if isinstance(schedule, Schedule):
        return schedule._at(count)
    if not callable(schedule):
        return filled(count, schedule)
    if count.ndim:  # a user's function is only ever called with a 0-d count
        return torch.stack([_evaluate(schedule, item) for item in count]) if len(count) else wide(count)
    value: Any = schedule(count)
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex() and value.dtype != torch.bool:
        return to_device_async(value.reshape(()).to(widest(count.device)), count.device)
    if not is_number(value):
        name = getattr(schedule, "__name__", type(schedule).__name__)
        raise TypeError(f"The schedule {name} must return a number or a 0-d tensor, not {describe(value)}.")
    return filled(count, float(value))
