"""What all schedules share: how the count comes in, and in what dtype the value goes out."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Integral

import torch
from torch import Tensor

from .._base.errors import describe
from .._base.tensors import CPU, widest
from ._arguments import non_negative, settle


class Schedule(ABC):
    """A function of the count of applied updates that never reads the count on the host."""

    def __call__(self, count: int | Tensor) -> Tensor:
        """The value at `count`, with its shape and on its device."""
        name = type(self).__name__
        if isinstance(count, Integral) and not isinstance(count, bool):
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
    """The count in the dtype of a schedule's values."""
    return count.to(widest(count.device))


def filled(count: Tensor, value: float) -> Tensor:
    """`value` for each count, made without a transfer."""
    return torch.full_like(count, value, dtype=widest(count.device))


@dataclass(frozen=True)
class constant(Schedule):
    """`value` at every count.

    >>> schedules.constant(0.1)(1000).item()
    0.1
    """

    value: float

    def __post_init__(self) -> None:
        settle(self, value=non_negative)

    def _at(self, count: Tensor) -> Tensor:
        return filled(count, self.value)
