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
from .rounding import LEAF_STRIDE
from .sharding import ShardSpec
from .slots import BLOCK, HALF, WEIGHTS, Key, SlotSpec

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
    narrow: tuple[tuple[Key, SlotSpec], ...] = ()
    """Which of its weights and slots are stored narrower than `dtype`, and how."""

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
        self.narrow = dict(self.leaves[0].narrow)
        self.half_keys = [HALF] if self.half and WEIGHTS not in self.narrow else []
        """`[HALF]` if the half copy is a buffer of its own."""
        self.kind = (partitions[0], self.dtype, self.half, self.is_complex, bool(self.narrow))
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

    @cached_property
    def row_counters(self) -> Tensor:
        """For each row, the rounding counter of its first element, less the seed."""
        pairs = zip(self.leaf_ids, self.leaves)
        starts = [torch.arange(0, leaf.size, BLOCK, device=CPU) + i * LEAF_STRIDE for i, leaf in pairs]
        return to_device_async(torch.cat(starts).to(torch.int32), self.device)

    @cached_property
    def row_sizes(self) -> Tensor:
        """For each row, how many of its elements are not padding."""
        left = [torch.arange(leaf.size, 0, -BLOCK, device=CPU) for leaf in self.leaves]
        return to_device_async(torch.cat(left).clamp(max=BLOCK).to(torch.int32), self.device)

    @property
    def row_tables(self) -> list[Tensor]:
        """The constant tensors that an update of this group reads."""
        return [*self.row_leaves, *((self.row_counters, self.row_sizes) if self.narrow else ())]

    def split(self, rows: Tensor) -> Sequence[Tensor]:
        """Split a tensor that has the group's rows into its chunks."""
        return rows.split(self.chunk_rows) if len(self.chunks) > 1 else (rows,)

    def slot_spec(self, key: Key) -> SlotSpec:
        """How the flat buffer under `key` is stored."""
        return self._half_spec if key == HALF else self.narrow.get(key, self._spec)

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
