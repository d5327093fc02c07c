"""What an engine is asked to do for one group of leaves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from torch import Tensor

from .._optim_core.fused_chain import Coefficients, FusedChain
from .._state.flat_buffer import FlatBuffer
from .._state.flat_group import FlatGroup
from .._state.packed import Key

FlatBuffers: TypeAlias = dict[Key, FlatBuffer]


@dataclass(frozen=True)
class UpdateArgs:
    """One partition's update of a group. Each tensor is 0-d, or has a value for each leaf."""

    name: str
    fused: FusedChain
    go: Tensor
    """Whether the leaf steps. If not, its weights and slots stay bit-identical."""
    gain: Tensor
    """What the gradient is multiplied by first: the unscaling and the clips."""
    coefficients: Coefficients


class GroupUpdate(Protocol):
    """The two passes over a group's gradients."""

    def squares(self, unscale: Tensor) -> Tensor:
        """The sum of the squares of the gradients times `unscale`. It isn't finite if one of them isn't."""

    def prepare(self, flat_buffers: FlatBuffers, update_args: Sequence[UpdateArgs]) -> Callable[[], FlatBuffers]:
        """Do all that may fail or take long. The function returned writes, and gives the group's new columns."""


Backend: TypeAlias = Callable[[FlatGroup, Sequence[Tensor | None]], GroupUpdate]
