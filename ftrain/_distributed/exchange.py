"""What the ranks send each other in a step: weights before the loss, gradients after it, and the norm."""

import weakref
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from .. import tree
from .._base.errors import listing
from .._base.tensors import as_bytes, is_readable, to_device_async
from .._state.flat_buffer import FlatBuffer
from .._state.flat_group import FlatGroup
from .._state.packed import HALF, PackedState
from .._state.pool import Pool
from .blocks import Blocks
from .buckets import BUCKET, Bucket, cut_along, runs
from .placing import Shard, is_plain
from .process_groups import ProcessGroups, RanksDisagree

BLOCKS = 16
"""A model is gathered in about this many blocks, within the limits below, which are in values."""
SMALLEST_BLOCK, LARGEST_BLOCK = 1 << 16, 1 << 26


class Exchange:
    """For the states of one layout."""

    def __init__(self, packed: PackedState, mesh: Any, shard: Shard) -> None:
        self.leaves, self.devices = packed.layout.leaves, packed.devices
        self.process_groups = ProcessGroups(mesh, list(packed.layout.shard_specs.values()))
        self._pool = None if shard == "params" else Pool()  # a pool would keep what the blocks are there to free
        self._sizes = {i: prod(leaf.full_shape) for i, leaf in enumerate(self.leaves)}
        cut = [i for i, leaf in enumerate(self.leaves) if cut_along(leaf) is not None]
        # Vectors are few, and are used out of order, so they stay gathered.
        passing = [i for i in cut if shard == "params" and len(self.leaves[i].shape) > 1]
        share = sum(self._sizes[i] for i in passing) // BLOCKS
        self.blocks = self._buckets(passing, min(max(share, SMALLEST_BLOCK), LARGEST_BLOCK))
        self._lasting = self._buckets(sorted(set(cut).difference(passing)), BUCKET)
        self._for_gradients = lru_cache(8)(lambda numbers: self._buckets(numbers, BUCKET))
        self._known: weakref.WeakValueDictionary[int, FlatBuffer | Tensor] = weakref.WeakValueDictionary()

    def for_loss(self, pieces: Sequence[Tensor], blocks: Blocks | None) -> list[Tensor]:
        """The weights as the loss gets them."""
        weights = list(pieces)
        for i, leaf in enumerate(self.leaves):
            if leaf.shard_spec and leaf.shard_spec.given:
                weights[i] = leaf.shard_spec.as_dtensor(pieces[i])
            elif blocks and i in blocks.block_of:
                weights[i] = blocks.weight(i)
        for bucket in self._lasting:
            for i, whole in bucket.gather(pieces).items():
                weights[i] = whole
        return weights

    def summed(self, grads: dict[int, Tensor], reached: Collection[int], blocks: Blocks | None) -> dict[int, Tensor]:
        """This rank's piece of the sum of each gradient that any rank has. `grads` is emptied on the way."""
        for i in sorted(grads):
            if (shard_spec := self.leaves[i].shard_spec) and shard_spec.given:
                grads[i] = shard_spec.to_local(grads[i])
        if not self.process_groups.data:
            return grads
        rows = blocks.rows(reached) if blocks else []
        pending = [work for bucket, row in rows for work in bucket.finish(row)]
        for bucket in self._for_gradients(tuple(i for i in reached if not blocks or i not in blocks.block_of)):
            buffer = bucket.empty(bucket.rows, bucket.dtype)
            for i in bucket.leaves:
                bucket.put(buffer, i, grads.pop(i, None))
            rows.append((bucket, bucket.reduce(buffer)))
            pending += bucket.finish(rows[-1][1])
        for work in pending:
            work.wait()
        numbers = set(reached)
        return {i: own for bucket, row in rows for i, own in bucket.pieces(row, numbers & {*bucket.leaves}).items()}

    def pooled(
        self, squares: Mapping[FlatGroup, Tensor], sound: Tensor, witnesses: Mapping[str, Tensor]
    ) -> tuple[dict[FlatGroup, Tensor], Tensor]:
        """The groups' sums of squares over all pieces, and whether every rank may step: the same bits on each.

        `witnesses` are values that must be the same everywhere. Where the host can't look, a difference is a skip.
        """
        own = [
            total if self.process_groups.leads(_axes(group)) else torch.zeros_like(total)
            for group, total in squares.items()
        ]
        values = [to_device_async(value, sound.device).to(own[0].dtype) for value in (*own, sound, *witnesses.values())]
        sums, flags, seen = self.process_groups.all_gather(torch.stack(values)).split([len(own), 1, len(witnesses)], 1)
        are_alike = (seen.nan_to_num() == seen[0].nan_to_num()).all(0)
        if is_readable(are_alike) and not are_alike.all():
            raise RanksDisagree(
                f"The ranks disagree on {listing(name for name, alike in zip(witnesses, are_alike) if not alike)}, so "
                "they would drift apart. Give every rank the same values. After a state was edited or loaded on some "
                "ranks only, step.init(state) gives all the first rank's."
            )
        return dict(zip(squares, sums.sum(0))), flags.all() & are_alike.all()

    def is_known(self, packed: PackedState) -> bool:
        """Whether these weights and slots came from a step of these ranks, and nobody can have edited them since."""
        is_exposed = any(flat_buffer.exposed for flat_buffer in _flat_buffers(packed))
        return not is_exposed and all(id(mark) in self._known for mark in _marks(packed))

    def know(self, packed: PackedState) -> None:
        self._known.update({id(mark): mark for mark in _marks(packed)})

    def _buckets(self, numbers: Iterable[int], most: int) -> list[Bucket]:
        def kind(i: int) -> Hashable:
            leaf = self.leaves[i]
            return leaf.dtype, leaf.half, leaf.fixed, self.devices[i], cut_along(leaf) is None

        return [
            Bucket(self.process_groups, {i: self.leaves[i] for i in run}, self.devices[run[0]], self._pool)
            for run in runs({i: kind(i) for i in numbers}, self._sizes, most)
        ]


def strayed(process_groups: ProcessGroups, packed: PackedState) -> Tensor:
    """Whether this rank's weights, slots or counts differ from those of the first rank that holds the same pieces."""
    by_axes = defaultdict(list, {(): tree.leaves([packed.unpacked_slots, packed.counts, *packed.scalars.values()])})
    for flat_buffer in _flat_buffers(packed):
        by_axes[_axes(flat_buffer.group)] += flat_buffer.leaves
    for i in packed.layout.frozen:
        by_axes[shard_spec.axes if (shard_spec := packed.layout.shard_specs.get(i)) else ()].append(packed.frozen[i])
    sums = {axes: _checksum(tensors, packed.scalar_device) for axes, tensors in by_axes.items()}
    return torch.stack([own != process_groups.broadcast(own, but=axes) for axes, own in sums.items()]).any()


def _checksum(tensors: Iterable[Tensor], scalar_device: torch.device) -> Tensor:
    total = torch.zeros((), dtype=torch.int64, device=scalar_device)
    for tensor in filter(is_plain, tensors):
        words = as_bytes(tensor).view({1: torch.uint8, 2: torch.int16}.get(tensor.itemsize, torch.int32))
        total += to_device_async(words.sum(dtype=torch.int64), scalar_device)
    return total


def _marks(packed: PackedState) -> list[FlatBuffer | Tensor]:
    """An edit or a load replaces one of these. One of any slot replaces its partition's count."""
    return [*_flat_buffers(packed), *packed.counts.values(), *packed.frozen.values()]


def _flat_buffers(packed: PackedState) -> Iterable[FlatBuffer]:
    return (flat_buffer for own in packed.flat_buffers.values() for key, flat_buffer in own.items() if key != HALF)


def _axes(group: FlatGroup) -> tuple[Any, ...]:
    return shard_spec.axes if (shard_spec := group.leaves[0].shard_spec) else ()
