"""Lookup tables that give the Triton kernels each leaf's offset and the address of its gradient."""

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
"""The number of elements that one Triton program handles."""
KINDS = {torch.float32: 1, torch.float16: 2, torch.bfloat16: 3}
"""Codes for the gradient dtypes that the kernels read directly. Code 0 means that there is no gradient."""


class Tiles(NamedTuple):
    """The tables that are constant for a group. `kernels.py` describes them."""

    tile_leaves: Tensor
    extents: Tensor


_tiles: weakref.WeakKeyDictionary[FlatGroup, Tiles] = weakref.WeakKeyDictionary()
_sources: weakref.WeakKeyDictionary[FlatGroup, tuple[list[int], Tensor]] = weakref.WeakKeyDictionary()
"""Each group's last table of addresses. A caching allocator gives most steps the same ones."""


def tiles_of(group: FlatGroup) -> Tiles:
    if group not in _tiles:
        sizes = [leaf.size for leaf in group.leaves]
        counts = [-(-size // TILE) for size in sizes]
        tile_leaves = np.arange(len(sizes), dtype=np.int32).repeat(counts)
        leaf_extents = np.array(list(zip(accumulate(counts, initial=0), group.offsets, sizes)), dtype=np.int64)
        _tiles[group] = Tiles(
            *(to_device_async(torch.from_numpy(table), group.device) for table in (tile_leaves, leaf_extents))
        )
    return _tiles[group]


class Sources:
    """The table of gradient addresses for one update. It is copied through pinned memory, to avoid a host sync."""

    def __init__(self, group: FlatGroup, grads: Sequence[Tensor | None]) -> None:
        self.grads = [None if grad is None else _readable(grad, leaf) for grad, leaf in zip(grads, group.leaves)]
        """Keeps the gradients alive, since the table holds only their addresses."""
        entries: list[int] = []
        for grad in self.grads:
            address = 0 if grad is None else grad.data_ptr()  # autograd's lazy zeros have no memory either
            entries += (address, KINDS[grad.dtype]) if grad is not None and address else (0, 0)
        if (last := _sources.get(group)) is None or last[0] != entries:
            table = to_device_async(torch.from_numpy(np.array(entries, dtype=np.int64)), group.device)
            last = _sources[group] = entries, table
        self.table = last[1]


def are_plain(grads: Sequence[Tensor | None]) -> bool:
    """Whether no gradient is a tensor subclass, whose values may not be at its `data_ptr()`."""
    return set(map(type, grads)) <= {Tensor, torch.nn.Parameter, type(None)}


def _readable(grad: Tensor, leaf: Leaf) -> Tensor:
    """Return `grad` in the leaf's memory order and in a dtype that the kernels read, copying only if needed."""
    if leaf.order:
        grad = grad.permute(leaf.order)
    if grad.dtype not in KINDS:
        grad = grad.float()
    return (grad.resolve_neg() if grad.is_neg() else grad).contiguous()
