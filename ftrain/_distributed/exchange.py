"""What the ranks send each other in a step: weights before the loss, gradients after it, and the norm."""

import weakref
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from .._messages import listing
from .._state.column import Column
from .._state.contents import HALF, Contents
from .._state.group import Group
from .._state.pool import Pool
from .._tensors import as_bytes, is_readable, send
from .blocks import Blocks
from .buckets import BUCKET, Bucket, cut_along, runs
from .placing import Shard
from .team import RanksDisagree, Team

BLOCKS = 16
"""A model is gathered in about this many blocks, within the limits below, which are in values."""
SMALLEST_BLOCK, LARGEST_BLOCK = 1 << 16, 1 << 26


class Exchange:
    """For the states of one layout."""

    def __init__(self, contents: Contents, mesh: Any, shard: Shard) -> None:
        self.leaves, self.devices = contents.layout.leaves, contents.devices
        self.team = Team(mesh, list(contents.layout.places.values()))
        self._pool = None if shard == "params" else Pool()  # a pool would keep what the blocks are there to free
        self._sizes = {i: prod(leaf.whole_shape) for i, leaf in enumerate(self.leaves)}
        cut = [i for i, leaf in enumerate(self.leaves) if cut_along(leaf) is not None]
        # Vectors are few, and are used out of order, so they stay gathered.
        passing = [i for i in cut if shard == "params" and len(self.leaves[i].shape) > 1]
        share = sum(self._sizes[i] for i in passing) // BLOCKS
        self.blocks = self._buckets(passing, min(max(share, SMALLEST_BLOCK), LARGEST_BLOCK))
        self._lasting = self._buckets(sorted(set(cut).difference(passing)), BUCKET)
        self._for_gradients = lru_cache(8)(lambda numbers: self._buckets(numbers, BUCKET))
        self._known: weakref.WeakSet[Column] = weakref.WeakSet()

    def for_loss(self, pieces: Sequence[Tensor], blocks: Blocks | None) -> list[Tensor]:
        """The weights as the loss gets them."""
        weights = list(pieces)
        for i, leaf in enumerate(self.leaves):
            if leaf.place and leaf.place.given:
                weights[i] = leaf.place.shown(pieces[i])
            elif blocks and i in blocks.block_of:
                weights[i] = blocks.weight(i)
        for bucket in self._lasting:
            for i, whole in bucket.gather(pieces).items():
                weights[i] = whole
        return weights

    def summed(self, grads: dict[int, Tensor], reached: Collection[int], blocks: Blocks | None) -> dict[int, Tensor]:
        """This rank's piece of the sum of each gradient that any rank has. `grads` is emptied on the way."""
        for i in sorted(grads):
            if (place := self.leaves[i].place) and place.given:
                grads[i] = place.piece(grads[i])
        if not self.team.data:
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
        self, squares: Mapping[Group, Tensor], sound: Tensor, witnesses: Mapping[str, Tensor]
    ) -> tuple[dict[Group, Tensor], Tensor]:
        """The groups' sums of squares over all pieces, and whether every rank may step: the same bits on each.

        `witnesses` are values that must be the same everywhere. Where the host can't look, a difference is a skip.
        """
        own = [total if self.team.leads(_axes(group)) else torch.zeros_like(total) for group, total in squares.items()]
        values = [send(value, sound.device).to(own[0].dtype) for value in (*own, sound, *witnesses.values())]
        sums, flags, seen = self.team.stacked(torch.stack(values)).split([len(own), 1, len(witnesses)], 1)
        are_alike = (seen.nan_to_num() == seen[0].nan_to_num()).all(0)
        if is_readable(are_alike) and not are_alike.all():
            raise RanksDisagree(
                f"The ranks disagree on {listing(name for name, alike in zip(witnesses, are_alike) if not alike)}, so "
                "they would drift apart. Give every rank the same values. After a state was edited or loaded on some "
                "ranks only, step.init(state) gives all the first rank's."
            )
        return dict(zip(squares, sums.sum(0))), flags.all() & are_alike.all()

    def is_known(self, contents: Contents) -> bool:
        """Whether these weights and slots came from a step of these ranks, and nobody can have edited them since."""
        return all(column in self._known and not column.lent for column in _columns(contents))

    def know(self, contents: Contents) -> None:
        self._known.update(_columns(contents))

    def _buckets(self, numbers: Iterable[int], most: int) -> list[Bucket]:
        def kind(i: int) -> Hashable:
            leaf = self.leaves[i]
            return leaf.dtype, leaf.half, leaf.fixed, self.devices[i], cut_along(leaf) is None

        return [
            Bucket(self.team, {i: self.leaves[i] for i in run}, self.devices[run[0]], self._pool)
            for run in runs({i: kind(i) for i in numbers}, self._sizes, most)
        ]


def checksum(contents: Contents) -> Tensor:
    """Of the weights and slots that every rank holds whole. A float64 holds it exactly."""
    total = torch.zeros((), dtype=torch.int64, device=contents.home)
    for leaf in (leaf for column in _columns(contents) if not _axes(column.group) for leaf in column.leaves):
        total += send(as_bytes(leaf).view(torch.int32).sum(dtype=torch.int64), contents.home)
    return total % (1 << 52)


def _columns(contents: Contents) -> Iterable[Column]:
    return (column for own in contents.columns.values() for key, column in own.items() if key != HALF)


def _axes(group: Group) -> tuple[Any, ...]:
    return place.axes if (place := group.leaves[0].place) else ()
