"""The tables through which the Triton kernels find each leaf, and its gradient where the backward pass left it."""

import weakref
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._base.tensors import to_device_async
from ..._state.flat_group import FlatGroup, Leaf

TILE = 2048
"""The values that one program takes."""
KINDS = {torch.float32: 1, torch.float16: 2, torch.bfloat16: 3}
"""The gradients that are read as they are. Kind 0 is a missing one."""


class Tiles(NamedTuple):
    """The tables that never change. See `triton_kernels`."""

    tile_leaves: Tensor
    places: Tensor


_tiles: weakref.WeakKeyDictionary[FlatGroup, Tiles] = weakref.WeakKeyDictionary()


def tiles_of(group: FlatGroup) -> Tiles:
    if group not in _tiles:
        sizes = [leaf.size for leaf in group.leaves]
        counts = [-(-size // TILE) for size in sizes]
        tile_leaves = np.arange(len(sizes), dtype=np.int32).repeat(counts)
        places = np.array(list(zip(accumulate(counts, initial=0), group.offsets, sizes)), dtype=np.int64)
        _tiles[group] = Tiles(
            *(to_device_async(torch.from_numpy(table), group.device) for table in (tile_leaves, places))
        )
    return _tiles[group]


class Sources:
    """One update's gradients. Their addresses reach a GPU through pinned memory, so the host doesn't wait."""

    def __init__(self, group: FlatGroup, grads: Sequence[Tensor | None]) -> None:
        self.grads = [None if grad is None else _readable(grad, leaf) for grad, leaf in zip(grads, group.leaves)]
        """The table has only their addresses, so this is what keeps them alive."""
        entries: list[int] = []
        for grad in self.grads:
            address = 0 if grad is None else grad.data_ptr()  # autograd's lazy zeros have no memory either
            entries += (address, KINDS[grad.dtype]) if grad is not None and address else (0, 0)
        self.table = to_device_async(torch.from_numpy(np.array(entries, dtype=np.int64)), group.device)


def are_plain(grads: Sequence[Tensor | None]) -> bool:
    """A subclass may keep its values anywhere but at its address."""
    return set(map(type, grads)) <= {Tensor, torch.nn.Parameter, type(None)}


def _readable(grad: Tensor, leaf: Leaf) -> Tensor:
    """The gradient itself if its memory holds its values in the order of the leaf's. Otherwise, a copy that does."""
    if leaf.order:
        grad = grad.permute(leaf.order)
    if grad.dtype not in KINDS:
        grad = grad.float()
    return (grad.resolve_neg() if grad.is_neg() else grad).contiguous()
