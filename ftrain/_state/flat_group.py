"""The packing of leaves that are updated alike into one buffer of equal rows."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any

import torch
from torch import Tensor

from .._base import internals
from .._base.modes import is_tracing
from .._base.tensors import CPU, real, to_device_async
from .pool import Pool
from .sharding import ShardSpec
from .slots import HALF, Key, SlotSpec

BLOCK = 128
"""The values in a row. Each leaf is padded to whole rows, so that a row has one leaf's flags and counts."""

CHUNK = {"cpu": 1 << 21, "other": 1 << 26}
"""Gradients are gathered this many values at a time, so that there is never a second copy of them all."""
ALONE = {"cpu": 1 << 17, "other": 1 << 24}
"""A leaf of this many values is a window by itself, and its gradient is read where it lies."""


@dataclass(frozen=True)
class Leaf:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """Dense, in the order that the given tensor had: a channels-last weight stays so."""
    given: torch.dtype
    dtype: torch.dtype
    """In the state."""
    fixed: bool
    """Whether it is frozen whatever the spec says."""
    half: torch.dtype | None = None
    """The dtype of its low-precision copy, if it has one."""
    shard_spec: ShardSpec | None = None
    """If this rank has a piece of it only. `shape` and `strides` are then the piece's."""

    @property
    def full_shape(self) -> tuple[int, ...]:
        return self.shard_spec.shape if self.shard_spec else self.shape

    @cached_property
    def size(self) -> int:
        """In real values."""
        return prod(self.shape) * (2 if self.dtype.is_complex else 1)

    @cached_property
    def order(self) -> tuple[int, ...] | None:
        """The permutation of its dimensions that is contiguous, unless it is contiguous already."""
        order = sorted(range(len(self.shape)), key=lambda dim: -self.strides[dim])
        moved = [dim for dim in order if self.shape[dim] > 1]
        return None if moved == sorted(moved) else tuple(order)


class FlatGroup:
    """Leaves with the same partitions, dtypes and device. Each slot of a group is one buffer of shape (rows, BLOCK)."""

    def __init__(self, leaves: dict[int, Leaf], partitions: tuple[str, ...], device: torch.device) -> None:
        kind = "cpu" if device.type == "cpu" else "other"
        self.leaf_ids = tuple(sorted(leaves, key=lambda i: (leaves[i].size >= ALONE[kind], leaves[i].shape)))
        self.leaves = [leaves[i] for i in self.leaf_ids]
        self.partitions, self.device, self.device_type = partitions, device, device.type
        self.half, self.is_complex = self.leaves[0].half, self.leaves[0].dtype.is_complex
        self.dtype = self.leaves[0].dtype.to_real()
        self.leaf_rows = [-(-leaf.size // BLOCK) for leaf in self.leaves]
        self.offsets = [BLOCK * row for row in accumulate(self.leaf_rows, initial=0)]
        self.shape = (sum(self.leaf_rows), BLOCK)
        self.pool = Pool()
        self._spec, self._half_spec = SlotSpec(self.dtype), SlotSpec(self.half or self.dtype)

        self.chunks: list[range] = []
        """Runs of leaves, by their positions in the group."""
        start = 0
        for end, leaf in enumerate(self.leaves, 1):
            is_last = end == len(self.leaves) or self.leaves[end].size >= ALONE[kind]
            if is_last or leaf.size >= ALONE[kind] or self.offsets[end] - self.offsets[start] >= CHUNK[kind]:
                self.chunks.append(range(start, end))
                start = end
        self.chunk_rows = [(self.offsets[run.stop] - self.offsets[run.start]) // BLOCK for run in self.chunks]

    @cached_property
    def row_leaves(self) -> tuple[Tensor, ...]:
        """For each window, the position of the leaf that each of its rows belongs to."""
        positions = torch.arange(len(self.leaves), dtype=torch.int32, device=CPU)
        table = positions.repeat_interleave(torch.tensor(self.leaf_rows, device=CPU))
        return to_device_async(table, self.device).split(self.chunk_rows)

    def slot_spec(self, key: Key) -> SlotSpec:
        """How the flat buffer under `key` is stored."""
        return self._half_spec if key == HALF else self._spec

    def views(self, flat: Tensor) -> list[Tensor]:
        """The leaves inside a flat buffer. Neighbours of one shape are cut out in one call."""
        values = torch.view_as_complex(flat.view(-1, 2)) if self.is_complex else flat
        found: list[Tensor] = []
        for count, geometry in self._runs:
            found += values.as_strided(*geometry).unbind() if count > 1 else (values.as_strided(*geometry),)
        return found

    @cached_property
    def _runs(self) -> list[tuple[int, tuple[Any, ...]]]:
        """For each run of leaves that are alike: their number, and the arguments of `as_strided` for them all."""
        width, runs, k = 2 if self.is_complex else 1, [], 0
        for (shape, strides), alike in itertools.groupby(self.leaves, lambda leaf: (leaf.shape, leaf.strides)):
            count, step = len(list(alike)), (self.offsets[k + 1] - self.offsets[k]) // width
            geometry = ((count, *shape), (step, *strides)) if count > 1 else (shape, strides)
            runs.append((count, (*geometry, self.offsets[k] // width)))
            k += count
        return runs

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        """A new buffer that holds a copy of one tensor for each leaf."""
        if is_tracing():
            return self.joined(tensors, self.dtype)
        flat = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        internals.copy_all(self.views(flat), tensors)
        return flat

    def joined(self, tensors: Sequence[Tensor | None], dtype: torch.dtype) -> Tensor:
        """The same out of place, as a compiler wants it, with zeros for None."""
        pieces = []
        for tensor, leaf in zip(tensors, self.leaves):
            if tensor is not None:
                pieces.append(real(tensor.permute(leaf.order) if leaf.order else tensor).reshape(-1).to(dtype))
            missing = -leaf.size % BLOCK + (leaf.size if tensor is None else 0)
            pieces.append(torch.zeros(missing, dtype=dtype, device=self.device))
        return torch.cat(pieces).view(self.shape)
