"""Leaves laid side by side, so that one collective moves many."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._base.tensors import real
from .._state.flat_group import Leaf
from .._state.pool import Pool
from .process_groups import ProcessGroups, all_gather_into

BUCKET = 1 << 23
"""The values in a bucket, unless one leaf has more."""


def runs(kinds: Mapping[int, Hashable], sizes: Mapping[int, int], most: int) -> list[list[int]]:
    """Leaves of one kind, in order, cut into runs of at most `most` values. Every rank gets the same."""
    found: list[list[int]] = []
    open_runs: dict[Hashable, list[int]] = {}
    filled: dict[Hashable, int] = defaultdict(int)
    for i, kind in kinds.items():
        if kind not in open_runs or filled[kind] + sizes[i] > most:
            open_runs[kind], filled[kind] = [], 0
            found.append(open_runs[kind])
        open_runs[kind].append(i)
        filled[kind] += sizes[i]
    return found


def cut_along(leaf: Leaf) -> int | None:
    """The dimension along which ftrain has sharded a leaf, if it has."""
    return leaf.shard_spec.cut_along if leaf.shard_spec and not leaf.shard_spec.given else None


class Bucket:
    """A buffer with a row for each rank, which holds that rank's piece of each leaf, padded to the largest piece.

    The leaves have one dtype, and are all sharded by ftrain or none is. If none is, there is one row.
    """

    def __init__(
        self, process_groups: ProcessGroups, leaves: Mapping[int, Leaf], device: torch.device, pool: Pool | None
    ) -> None:
        self.process_groups, self.leaves, self.device, self.pool = process_groups, leaves, device, pool
        first = next(iter(leaves.values()))
        self.dtype, self.is_sharded = first.dtype, cut_along(first) is not None
        self.rows = dist.get_world_size(process_groups.data[-1]) if self.is_sharded else 1
        self._shapes = {i: list(leaf.full_shape if self.is_sharded else leaf.shape) for i, leaf in leaves.items()}
        for i, shape in self._shapes.items():
            if (dim := cut_along(leaves[i])) is not None:
                shape[dim] = -(-shape[dim] // self.rows)
        *starts, self.width = accumulate(map(prod, self._shapes.values()), initial=0)
        self._starts = dict(zip(leaves, starts))

    def empty(self, rows: int, dtype: torch.dtype) -> Tensor:
        if self.pool is None:
            return torch.empty(rows, self.width, dtype=dtype, device=self.device)
        return self.pool.empty((rows, self.width), dtype, self.device, keep=64)

    def put(self, buffer: Tensor, i: int, grad: Tensor | None, *, add: bool = False) -> None:
        """Write a leaf's whole gradient, or zeros, to its place in every row."""
        target, dim = self._view(buffer, i), cut_along(self.leaves[i])
        if grad is None:
            target.zero_()
            return
        if dim is not None:
            if missing := self.rows * self._shapes[i][dim] - grad.shape[dim]:
                grad = torch.cat([grad, grad.new_zeros(*grad.shape[:dim], missing, *grad.shape[dim + 1 :])], dim)
            grad = grad.unflatten(dim, (self.rows, -1)).movedim(dim, 0)
        (target.add_ if add else target.copy_)(grad)

    def reduce(self, buffer: Tensor) -> Tensor:
        """This rank's row, summed over the ranks that share the leaves out. The buffer is used up."""
        if not self.is_sharded:
            return buffer
        axis, own = self.process_groups.data[-1], self.empty(1, buffer.dtype)
        if self.device.type == "cpu":  # gloo's own reduce-scatter sends every row to every rank
            arrived = self.empty(self.rows, buffer.dtype)
            dist.all_to_all_single(real(arrived), real(buffer), group=axis)
            return torch.sum(arrived, 0, keepdim=True, out=own)
        scatter: Any = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
        scatter(real(own).view(-1), real(buffer).view(-1), group=axis)
        return own

    def finish(self, row: Tensor) -> Iterator[Any]:
        """Sum a row from `reduce` over the ranks that hold the same pieces. Yields what to wait for."""
        *first, last = self.process_groups.data[: -1 if self.is_sharded else None] or [None]
        for axis in first:
            dist.all_reduce(real(row), group=axis)
        if last is not None:
            yield dist.all_reduce(real(row), group=last, async_op=True)

    def pieces(self, row: Tensor, numbers: Iterable[int]) -> dict[int, Tensor]:
        """Views of this rank's pieces in its row."""
        return {i: self._view(row, i)[0][tuple(map(slice, self.leaves[i].shape))] for i in numbers}

    def gather(self, pieces: Sequence[Tensor]) -> dict[int, Tensor]:
        """The whole leaves, from every rank's pieces."""
        dtype = pieces[next(iter(self.leaves))].dtype
        own, rows = self.empty(1, dtype), self.empty(self.rows, dtype)
        for i, target in self.pieces(own, self.leaves).items():
            target.copy_(pieces[i])
        all_gather_into(rows.view(torch.uint8), own.view(torch.uint8), self.process_groups.data[-1])
        found, in_order = {}, self.empty(self.rows, dtype).view(-1) if len(self.leaves) > 1 else None
        for i, leaf in self.leaves.items():
            dim: Any = cut_along(leaf)
            parts = self._view(rows, i).movedim(0, dim)
            if in_order is not None:
                parts = in_order.narrow(0, self.rows * self._starts[i], parts.numel()).view(parts.shape).copy_(parts)
            found[i] = parts.flatten(dim, dim + 1).narrow(dim, 0, leaf.full_shape[dim]).contiguous()
        return found

    def _view(self, buffer: Tensor, i: int) -> Tensor:
        shape = self._shapes[i]
        return buffer.narrow(1, self._starts[i], prod(shape)).view(len(buffer), *shape)
