"""`Schedule`, the base class that validates the count, and helpers for the dtype of a schedule's values."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from .._base.errors import describe
from .._base.numbers import is_integer
from .._base.tensors import CPU, widest
from ._arguments import non_negative, settle


class Schedule(ABC):
    """A function of the count of applied updates, computed on the count's device without a host-device sync."""

    def __call__(self, count: int | Tensor) -> Tensor:
        """The value at `count`, with its shape and on its device."""
        name = type(self).__name__
        if is_integer(count):
            if count < 0:
                raise ValueError(f"{name} was called with the count {count}, but counts start at 0.")
            count = torch.full((), int(count), dtype=torch.int64, device=CPU)
        if (
            not isinstance(count, Tensor)
            or count.is_floating_point()
            or count.is_complex()
            or count.dtype == torch.bool
        ):
            raise TypeError(
                f"{name} takes a count of updates, an int or an integer tensor, not {describe(count)}. "
                "For a plot, call it on torch.arange(steps)."
            )
        return self._at(count.long().clamp(min=0))

    @abstractmethod
    def _at(self, count: Tensor) -> Tensor:
        """The value at int64 counts that are not negative."""


def wide(count: Tensor) -> Tensor:
    """Cast `count` to the dtype of a schedule's values: the widest float that its device supports."""
    return count.to(widest(count.device))


def filled(count: Tensor, value: float) -> Tensor:
    """A tensor of `value` shaped like `count`, made without a host-to-device copy."""
    return torch.full_like(count, value, dtype=widest(count.device))


@dataclass(frozen=True)
class constant(Schedule):
    """`value` at every count.

    Examples:
        >>> schedules.constant(0.1)(1000).item()
        0.1
    """

    value: float

    def __post_init__(self) -> None:
        settle(self, value=non_negative)

    def _at(self, count: Tensor) -> Tensor:
        return filled(count, self.value)
