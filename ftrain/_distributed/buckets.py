"""Buckets: many leaves in one flat buffer, so that one collective moves them all."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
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

BUCKET_SIZE = 1 << 23
"""The most elements in a bucket. A larger leaf gets a bucket to itself."""


def assign_buckets(kinds: Mapping[int, Hashable], sizes: Mapping[int, int], max_size: int) -> list[list[int]]:
    """Split the leaf ids, in order, into buckets of one kind and at most `max_size` elements, alike on every rank."""
    buckets: list[list[int]] = []
    open_buckets: dict[Hashable, list[int]] = {}
    filled: dict[Hashable, int] = defaultdict(int)
    for i, kind in kinds.items():
        if kind not in open_buckets or filled[kind] + sizes[i] > max_size:
            open_buckets[kind], filled[kind] = [], 0
            buckets.append(open_buckets[kind])
        open_buckets[kind].append(i)
        filled[kind] += sizes[i]
    return buckets


def shard_dim(leaf: Leaf) -> int | None:
    """The dimension along which ftrain has sharded a leaf. None for an unsharded leaf or a user's DTensor."""
    return leaf.shard_spec.cut_along if leaf.shard_spec and not leaf.shard_spec.given else None


class Bucket:
    """The layout of a communication buffer. Row r holds rank r's shard of each leaf, padded to the largest shard.

    The leaves have one dtype, and either all or none of them are sharded by ftrain. An unsharded bucket has one row.
    """

    def __init__(
        self, process_groups: ProcessGroups, leaves: Mapping[int, Leaf], device: torch.device, pool: Pool | None
    ) -> None:
        self.process_groups, self.leaves, self.device, self.pool = process_groups, leaves, device, pool
        first = next(iter(leaves.values()))
        self.dtype, self.is_sharded = first.dtype, shard_dim(first) is not None
        self.rows = dist.get_world_size(process_groups.data[-1]) if self.is_sharded else 1
        self._shapes = {i: list(leaf.full_shape if self.is_sharded else leaf.shape) for i, leaf in leaves.items()}
        for i, shape in self._shapes.items():
            if (dim := shard_dim(leaves[i])) is not None:
                shape[dim] = -(-shape[dim] // self.rows)
        *starts, self.width = accumulate(map(prod, self._shapes.values()), initial=0)
        self._starts = dict(zip(leaves, starts))

    def empty(self, rows: int, dtype: torch.dtype) -> Tensor:
        if self.pool is None:
            return torch.empty(rows, self.width, dtype=dtype, device=self.device)
        return self.pool.empty((rows, self.width), dtype, self.device, keep=64)

    def put(self, buffer: Tensor, i: int, grad: Tensor | None, *, add: bool = False) -> None:
        """Write the full gradient of leaf `i` into `buffer`, one shard to each row. None writes zeros."""
        target, dim = self._view(buffer, i), shard_dim(self.leaves[i])
        if grad is None:
            target.zero_()
            return
        if dim is not None:
            if missing := self.rows * self._shapes[i][dim] - grad.shape[dim]:
                grad = torch.cat([grad, grad.new_zeros(*grad.shape[:dim], missing, *grad.shape[dim + 1 :])], dim)
            grad = grad.unflatten(dim, (self.rows, -1)).movedim(dim, 0)
        (target.add_ if add else target.copy_)(grad)

    def reduce(self, buffer: Tensor) -> Tensor:
        """Reduce-scatter `buffer` over the sharding axis, and return this rank's row. Don't use `buffer` again."""
        return self._start_scatter(buffer)() if self.is_sharded else buffer

    def start_sum(self, buffer: Tensor) -> Callable[[], Tensor]:
        """Begin `reduce` and `finish`. The function returned waits for them, and gives the row."""
        scattered = self._start_scatter(buffer) if self.is_sharded else None
        begun = [] if scattered else list(self.finish(buffer))

        def wait() -> Tensor:
            row = scattered() if scattered else buffer
            for work in self.finish(row) if scattered else begun:
                work.wait()
            return row

        return wait

    def _start_scatter(self, buffer: Tensor) -> Callable[[], Tensor]:
        axis, is_cpu = self.process_groups.data[-1], self.device.type == "cpu"
        received = self.empty(self.rows if is_cpu else 1, buffer.dtype)
        if is_cpu:  # gloo's own reduce-scatter sends every row to every rank
            work = dist.all_to_all_single(real(received), real(buffer), group=axis, async_op=True)
        else:
            reduce_scatter: Any = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
            work = reduce_scatter(real(received).view(-1), real(buffer).view(-1), group=axis, async_op=True)

        def wait() -> Tensor:
            work.wait()
            return torch.sum(received, 0, keepdim=True, out=self.empty(1, buffer.dtype)) if is_cpu else received

        return wait

    def finish(self, row: Tensor) -> Iterator[Any]:
        """All-reduce a row from `reduce` over the ranks that hold the same shards. Yields the handle to wait on."""
        *first, last = self.process_groups.data[: -1 if self.is_sharded else None] or [None]
        for axis in first:
            dist.all_reduce(real(row), group=axis)
        if last is not None:
            yield dist.all_reduce(real(row), group=last, async_op=True)

    def shard_views(self, row: Tensor, leaf_ids: Iterable[int]) -> dict[int, Tensor]:
        """Views of this rank's shards in `row`, without the padding."""
        return {i: self._view(row, i)[0][tuple(map(slice, self.leaves[i].shape))] for i in leaf_ids}

    def gather(self, shards: Sequence[Tensor]) -> dict[int, Tensor]:
        """All-gather the bucket's leaves. `shards` and the full tensors returned are indexed by leaf id."""
        dtype = shards[next(iter(self.leaves))].dtype
        local_row, rows = self.empty(1, dtype), self.empty(self.rows, dtype)
        for i, target in self.shard_views(local_row, self.leaves).items():
            target.copy_(shards[i])
        all_gather_into(rows.view(torch.uint8), local_row.view(torch.uint8), self.process_groups.data[-1])
        full_weights, in_order = {}, self.empty(self.rows, dtype).view(-1) if len(self.leaves) > 1 else None
        for i, leaf in self.leaves.items():
            dim: Any = shard_dim(leaf)
            chunks = self._view(rows, i).movedim(0, dim)
            if in_order is not None:
                chunks = (
                    in_order.narrow(0, self.rows * self._starts[i], chunks.numel()).view(chunks.shape).copy_(chunks)
                )
            full_weights[i] = chunks.flatten(dim, dim + 1).narrow(dim, 0, leaf.full_shape[dim]).contiguous()
        return full_weights

    def _view(self, buffer: Tensor, i: int) -> Tensor:
        shape = self._shapes[i]
        return buffer.narrow(1, self._starts[i], prod(shape)).view(len(buffer), *shape)
