"""Schedules made of parts: numbers, other schedules and the user's own functions."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from numbers import Real
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._base.errors import describe
from .._base.tensors import to_device_async, widest
from ._arguments import each, non_negative, settle, whole
from ._ramps import progress
from ._schedule import Schedule, filled, wide

Part: TypeAlias = float | Callable[[Tensor], float | Tensor]


@dataclass(frozen=True)
class warmup(Schedule):
    """A straight line from `start` to the first value of `schedule`, which begins once those `steps` are over:

        value = start + (schedule(0) - start) * count / steps        # while count < steps
        value = schedule(count - steps)                              # from then on

    `schedule` is a schedule, a number, or any function of the count.

    >>> schedules.warmup(schedules.linear(1.0, 0.0, 4), 2)(torch.arange(8)).tolist()
    [0.0, 0.5, 1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
    """

    schedule: Part
    steps: int
    _: KW_ONLY
    start: float = 0.0

    def __post_init__(self) -> None:
        settle(self, schedule=_part, steps=whole(0), start=non_negative)

    def _at(self, count: Tensor) -> Tensor:
        target = _evaluate(self.schedule, (count - self.steps).clamp(min=0))
        return torch.lerp(filled(count, self.start), target, progress(wide(count), self.steps))


@dataclass(frozen=True)
class join(Schedule):
    """Schedules one after another. At each of the `boundaries` the next takes over, and counts from 0:

        value = schedules[i](count - boundaries[i - 1])        # where boundaries[i - 1] <= count < boundaries[i]

    Each is a schedule, a number, or any function of the count. All are called at every update, each with a count that
    lies within its own span.

    >>> schedules.join([1.0, schedules.linear(0.5, 0.0, 2)], [3])(torch.arange(7)).tolist()
    [1.0, 1.0, 1.0, 0.5, 0.25, 0.0, 0.0]
    """

    schedules: Sequence[Part]
    boundaries: Sequence[int]

    def __post_init__(self) -> None:
        settle(self, schedules=each(_part), boundaries=each(whole(1)))
        _check_boundaries("join", "schedules", len(self.schedules), self.boundaries)

    def _at(self, count: Tensor) -> Tensor:
        return _in_turn(self.schedules, self.boundaries, count)


@dataclass(frozen=True)
class piecewise(Schedule):
    """Constant `values`, one after another. At each of the `boundaries` the next takes over:

        value = values[i]        # where boundaries[i - 1] <= count < boundaries[i]

    >>> schedules.piecewise([1.0, 0.1, 0.01], [2, 3])(torch.arange(5)).tolist()
    [1.0, 1.0, 0.1, 0.01, 0.01]
    """

    values: Sequence[float]
    boundaries: Sequence[int]

    def __post_init__(self) -> None:
        settle(self, values=each(non_negative), boundaries=each(whole(1)))
        _check_boundaries("piecewise", "values", len(self.values), self.boundaries)

    def _at(self, count: Tensor) -> Tensor:
        return _in_turn(self.values, self.boundaries, count)


def _part(value: Any, label: str) -> Part:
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


def _check_boundaries(owner: str, noun: str, parts: int, boundaries: Sequence[int]) -> None:
    if parts != len(boundaries) + 1:
        raise ValueError(
            f"{owner}'s {noun} must be one more than its boundaries, but they are {parts} and {len(boundaries)}. "
            f"Give at least one of the {noun}, and for each after the first the count at which it takes over."
        )
    if any(first >= second for first, second in pairwise(boundaries)):
        raise ValueError(
            f"{owner}'s boundaries must increase, but are {boundaries}. "
            "Give counts from the start of the run, not the length of each part."
        )


def _in_turn(parts: Sequence[Part], boundaries: Sequence[int], count: Tensor) -> Tensor:
    value = filled(count, 0.0)
    for part, first, stop in zip(parts, (0, *boundaries), (*boundaries, None)):
        if callable(part):
            own = _evaluate(part, (count - first).clamp(0, None if stop is None else stop - first - 1))
            value = torch.where(count >= first, own, value)
        else:
            value = torch.where(count >= first, part, value)
    return value


def _evaluate(part: Part, count: Tensor) -> Tensor:
    if isinstance(part, Schedule):
        return part._at(count)
    if not callable(part):
        return filled(count, part)
    if count.ndim:  # a user's function is promised one count at a time
        return torch.stack([_evaluate(part, one) for one in count]) if len(count) else wide(count)
    value: Any = part(count)
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex() and value.dtype != torch.bool:
        return to_device_async(value.reshape(()).to(widest(count.device)), count.device)
    if isinstance(value, bool) or not isinstance(value, Real):
        name = getattr(part, "__name__", type(part).__name__)
        raise TypeError(f"The schedule {name} must return a number or a 0-d tensor, not {describe(value)}.")
    return filled(count, float(value))
