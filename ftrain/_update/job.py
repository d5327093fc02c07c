"""What an engine is asked to do for one group of leaves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from torch import Tensor

from .._state.column import Column
from .._state.contents import Key
from .._state.group import Group
from ..optim._maths import Coefficients, Maths

Columns: TypeAlias = dict[Key, Column]


@dataclass(frozen=True)
class Turn:
    """One partition's update of a group. Each tensor is 0-d, or has a value for each leaf."""

    name: str
    maths: Maths
    go: Tensor
    """Whether the leaf steps. If not, its weights and slots stay bit-identical."""
    gain: Tensor
    """What the gradient is multiplied by first: the unscaling and the clips."""
    coefficients: Coefficients


class Job(Protocol):
    """The two passes over a group's gradients."""

    def squares(self, unscale: Tensor) -> Tensor:
        """The sum of the squares of the gradients times `unscale`. It isn't finite if one of them isn't."""

    def prepare(self, columns: Columns, turns: Sequence[Turn]) -> Callable[[], Columns]:
        """Do all that may fail or take long. The function returned writes, and gives the group's new columns."""


Engine: TypeAlias = Callable[[Group, Sequence[Tensor | None]], Job]
