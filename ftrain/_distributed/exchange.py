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
from .._messages import listing
from .._state.column import Column
from .._state.contents import HALF, Contents
from .._state.group import Group
from .._state.pool import Pool
from .._tensors import as_bytes, is_readable, send
from .blocks import Blocks
from .buckets import BUCKET, Bucket, cut_along, runs
from .placing import Shard, is_plain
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
        self._known: weakref.WeakValueDictionary[int, Column | Tensor] = weakref.WeakValueDictionary()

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
        is_lent = any(column.lent for column in _columns(contents))
        return not is_lent and all(id(mark) in self._known for mark in _marks(contents))

    def know(self, contents: Contents) -> None:
        self._known.update({id(mark): mark for mark in _marks(contents)})

    def _buckets(self, numbers: Iterable[int], most: int) -> list[Bucket]:
        def kind(i: int) -> Hashable:
            leaf = self.leaves[i]
            return leaf.dtype, leaf.half, leaf.fixed, self.devices[i], cut_along(leaf) is None

        return [
            Bucket(self.team, {i: self.leaves[i] for i in run}, self.devices[run[0]], self._pool)
            for run in runs({i: kind(i) for i in numbers}, self._sizes, most)
        ]


def strayed(team: Team, contents: Contents) -> Tensor:
    """Whether this rank's weights, slots or counts differ from those of the first rank that holds the same pieces."""
    by_axes = defaultdict(list, {(): tree.leaves([contents.loose, contents.counts, *contents.scalars.values()])})
    for column in _columns(contents):
        by_axes[_axes(column.group)] += column.leaves
    for i in contents.layout.frozen:
        by_axes[place.axes if (place := contents.layout.places.get(i)) else ()].append(contents.frozen[i])
    sums = {axes: _checksum(tensors, contents.home) for axes, tensors in by_axes.items()}
    return torch.stack([own != team.from_first(own, but=axes) for axes, own in sums.items()]).any()


def _checksum(tensors: Iterable[Tensor], home: torch.device) -> Tensor:
    total = torch.zeros((), dtype=torch.int64, device=home)
    for tensor in filter(is_plain, tensors):
        words = as_bytes(tensor).view({1: torch.uint8, 2: torch.int16}.get(tensor.itemsize, torch.int32))
        total += send(words.sum(dtype=torch.int64), home)
    return total


def _marks(contents: Contents) -> list[Column | Tensor]:
    """An edit or a load replaces one of these. One of any slot replaces its partition's count."""
    return [*_columns(contents), *contents.counts.values(), *contents.frozen.values()]


def _columns(contents: Contents) -> Iterable[Column]:
    return (column for own in contents.columns.values() for key, column in own.items() if key != HALF)


def _axes(group: Group) -> tuple[Any, ...]:
    return place.axes if (place := group.leaves[0].place) else ()
