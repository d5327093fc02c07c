"""Packs leaves that are updated the same way into one flat buffer of fixed-width rows."""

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
"""Elements per row. Each leaf is padded to whole rows, so per-leaf flags and step counts can be applied by row."""

CHUNK = {"cpu": 1 << 21, "other": 1 << 26}
"""Gradients are gathered in chunks of about this many elements, to avoid a second copy of all of them."""
ALONE = {"cpu": 1 << 17, "other": 1 << 24}
"""A leaf with at least this many elements is a chunk by itself, so its gradient can be read without a copy."""


@dataclass(frozen=True)
class Leaf:
    """The static metadata of one parameter."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """Dense strides in the original tensor's memory format, so a channels-last weight stays channels-last."""
    given: torch.dtype
    """The dtype of the tensor that the user passed to `init`."""
    dtype: torch.dtype
    """The dtype in which the state stores the leaf."""
    fixed: bool
    """Whether the leaf is frozen regardless of the optimizer spec."""
    half: torch.dtype | None = None
    """The dtype of its low-precision copy, if it has one."""
    shard_spec: ShardSpec | None = None
    """Set if the leaf is sharded. `shape` and `strides` then describe the local shard."""

    @property
    def full_shape(self) -> tuple[int, ...]:
        return self.shard_spec.shape if self.shard_spec else self.shape

    @cached_property
    def size(self) -> int:
        """The number of real elements. A complex element counts as two."""
        return prod(self.shape) * (2 if self.dtype.is_complex else 1)

    @cached_property
    def order(self) -> tuple[int, ...] | None:
        """The permutation of dimensions that makes the leaf contiguous, or None if it already is."""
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
        """Each chunk's leaves, as a range of positions in the group."""
        start = 0
        for end, leaf in enumerate(self.leaves, 1):
            is_last = end == len(self.leaves) or self.leaves[end].size >= ALONE[kind]
            if is_last or leaf.size >= ALONE[kind] or self.offsets[end] - self.offsets[start] >= CHUNK[kind]:
                self.chunks.append(range(start, end))
                start = end
        self.chunk_rows = [(self.offsets[run.stop] - self.offsets[run.start]) // BLOCK for run in self.chunks]

    @cached_property
    def row_leaves(self) -> tuple[Tensor, ...]:
        """For each chunk, a tensor that maps each row to its leaf's position in the group."""
        positions = torch.arange(len(self.leaves), dtype=torch.int32, device=CPU)
        table = positions.repeat_interleave(torch.tensor(self.leaf_rows, device=CPU))
        return to_device_async(table, self.device).split(self.chunk_rows)

    def slot_spec(self, key: Key) -> SlotSpec:
        """How the flat buffer under `key` is stored."""
        return self._half_spec if key == HALF else self._spec

    def views(self, flat: Tensor) -> list[Tensor]:
        """Return a view of `flat` for each leaf. Adjacent leaves of the same shape share one `as_strided` call."""
        values = torch.view_as_complex(flat.view(-1, 2)) if self.is_complex else flat
        found: list[Tensor] = []
        for count, geometry in self._runs:
            found += values.as_strided(*geometry).unbind() if count > 1 else (values.as_strided(*geometry),)
        return found

    @cached_property
    def _runs(self) -> list[tuple[int, tuple[Any, ...]]]:
        """For each run of leaves with equal shape and strides: its length, and `as_strided` arguments that cover it."""
        width, runs, k = 2 if self.is_complex else 1, [], 0
        for (shape, strides), alike in itertools.groupby(self.leaves, lambda leaf: (leaf.shape, leaf.strides)):
            count, step = len(list(alike)), (self.offsets[k + 1] - self.offsets[k]) // width
            geometry = ((count, *shape), (step, *strides)) if count > 1 else (shape, strides)
            runs.append((count, (*geometry, self.offsets[k] // width)))
            k += count
        return runs

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        """Copy `tensors`, one per leaf, into a new flat buffer."""
        if is_tracing():
            return self.joined(tensors, self.dtype)
        flat = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        internals.copy_all(self.views(flat), tensors)
        return flat

    def joined(self, tensors: Sequence[Tensor | None], dtype: torch.dtype) -> Tensor:
        """Like `pack`, but with no in-place operation, for tracing. A None becomes zeros."""
        segments = []
        for tensor, leaf in zip(tensors, self.leaves):
            if tensor is not None:
                segments.append(real(tensor.permute(leaf.order) if leaf.order else tensor).reshape(-1).to(dtype))
            missing = -leaf.size % BLOCK + (leaf.size if tensor is None else 0)
            segments.append(torch.zeros(missing, dtype=dtype, device=self.device))
        return torch.cat(segments).view(self.shape)
