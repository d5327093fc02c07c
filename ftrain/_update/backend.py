"""What a backend does for one group of leaves. The backends are `reference`, `packed` (with `triton`) and `traced`."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

from torch import Tensor

from .._state.flat_buffer import FlatBuffer
from .._state.flat_group import FlatGroup
from .._state.slots import Key
from .table import ScalarTable

FlatBuffers: TypeAlias = dict[Key, FlatBuffer]


class GroupUpdate(Protocol):
    """The two passes over one group's gradients."""

    def sum_squares(self, unscale: Tensor) -> Tensor:
        """The first pass: the sum of `(grad * unscale) ** 2`, which is not finite if any gradient is not."""

    def prepare(self, flat_buffers: FlatBuffers, table: ScalarTable) -> Callable[[], FlatBuffers]:
        """Do all that may fail or take long. The function returned makes the second pass, and gives the new buffers."""


Backend: TypeAlias = Callable[[FlatGroup, Sequence[Tensor | None]], GroupUpdate]
"""From a group and its gradients, with None for a leaf that the loss did not reach."""
