"""`shard="params"`: weights gathered block by block, and gradients reduced as soon as a block has them.

Ranks may run different modules, or none, so nobody knows which collective comes next. Each rank says what it waits for,
and all serve the earliest request. One that has finished keeps serving until every rank has.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from .._base import internals
from .._base.interrupts import uninterruptible
from .._base.tensors import CPU, is_readable
from .._state.layout import Layout
from .buckets import Bucket
from .process_groups import ProcessGroups, on_host
from .remote import Remote

HELD = 2
"""The blocks whose whole weights, and those whose whole gradients, a rank holds at a time."""

_FORWARD, _BACKWARD = 0, 1
_GATHER, _REDUCE = 0, 1
_DONE = 1 << 62


class Blocks:
    """One evaluation's traffic. `pieces` are this rank's weights, by leaf number."""

    def __init__(
        self, process_groups: ProcessGroups, layout: Layout, blocks: Sequence[Bucket], pieces: Sequence[Tensor]
    ) -> None:
        self.layout, self.blocks, self.pieces, self.host = layout, blocks, pieces, on_host(process_groups.data[-1])
        self.block_of = {i: b for b, block in enumerate(blocks) for i in block.leaves}
        self._sums: dict[int, Tensor] = {}
        """For each block that any rank had a gradient in, this rank's row of their sum."""
        self.reached: set[int] = set()
        self._whole: dict[int, dict[int, Tensor]] = {}
        self._staged: dict[int, tuple[Tensor, set[int]]] = {}
        self._expected: set[int] = set()
        self._counts: Tensor | None = None
        self._phase, self._is_open = _FORWARD, True

    def weight(self, i: int) -> Tensor:
        piece = self.pieces[i]
        outline = torch.empty(self.layout.leaves[i].full_shape, dtype=piece.dtype, device="meta")
        return Remote.of(outline, piece.device, partial(self._fetch, i), self.layout.paths[i])

    @contextmanager
    def microbatch(self, number: int, scale: Tensor) -> Iterator[None]:
        """Around one pass. A scale of 0 that the host can't see marks a part whose gradients are dropped."""
        self._phase, self._counts = 2 * number + _FORWARD, None if is_readable(scale) else scale != 0
        yield
        while self._staged:
            self._ask(_REDUCE, next(iter(self._staged)))

    def begin_backward(self, expected: Collection[int]) -> Collection[int]:
        self._phase, self._expected = self._phase | _BACKWARD, self.block_of.keys() & expected
        return self._expected

    def take(self, i: int, grad: Tensor) -> None:
        b = self.block_of[i]
        block = self.blocks[b]
        if b not in self._staged:
            if len(self._staged) == HELD:
                self._ask(_REDUCE, next(iter(self._staged)))
            self._staged[b] = block.empty(block.rows, block.dtype), set()
        buffer, arrived = self._staged[b]
        grad = grad if self._counts is None else torch.where(self._counts, grad, 0.0)
        block.put(buffer, i, grad, add=i in arrived)
        arrived.add(i)
        self.reached.add(i)
        if arrived >= self._expected.intersection(block.leaves):
            self._ask(_REDUCE, b)

    def close(self) -> None:
        """Serve the other ranks until all have finished, or failed."""
        self._is_open, self._whole, self._staged = False, {}, {}
        while self._serve(_DONE) != _DONE:
            pass

    def rows(self, reached: Collection[int]) -> list[tuple[Bucket, Tensor]]:
        """The sums of the blocks with these leaves. On a mesh of several dimensions, only other ranks may have one."""
        numbers = sorted({self.block_of[i] for i in reached if i in self.block_of})
        for b in set(numbers) - self._sums.keys():
            self._sums[b] = self.blocks[b].empty(1, self.blocks[b].dtype).zero_()
        return [(self.blocks[b], self._sums.pop(b)) for b in numbers]

    def _fetch(self, i: int) -> Tensor:
        if not self._is_open:
            raise RuntimeError(
                f'The weight {self.layout.paths[i]!r} was kept from a step with shard="params", where it exists only '
                "during the loss. Keep a clone of it, or use ftrain.bind."
            )
        if (b := self.block_of[i]) not in self._whole:
            self._whole = dict(list(self._whole.items())[1 - HELD :])
            self._ask(_GATHER, b)
        self._whole[b] = self._whole.pop(b)  # the last used goes last
        return self._whole[b][i]

    def _ask(self, action: int, b: int) -> None:
        """Requests are numbered in the order of a pass, so that a rank that skipped a block waits for the others."""
        position = len(self.blocks) - 1 - b if self._phase & _BACKWARD else b
        request = (self._phase * len(self.blocks) + position) * 2 + action
        while (b in self._staged) if action == _REDUCE else (b not in self._whole):
            self._serve(request, wanted=b if action == _GATHER else None)

    @torch.no_grad()
    def _serve(self, request: int, wanted: int | None = None) -> int:
        with uninterruptible(), internals.outside_modes():
            earliest = torch.tensor([request], device=CPU)
            dist.all_reduce(earliest, dist.ReduceOp.MIN, group=self.host)
            if (served := int(earliest)) == _DONE:
                return served
            phase, position = divmod(served // 2, len(self.blocks))
            b = len(self.blocks) - 1 - position if phase & _BACKWARD else position
            if served % 2 == _REDUCE:
                self._reduce(b)
            elif whole := self.blocks[b].gather(self.pieces):
                self._whole |= {b: whole} if b == wanted else {}
            return served

    def _reduce(self, b: int) -> None:
        block = self.blocks[b]
        buffer, arrived = self._staged.pop(b) if b in self._staged else (block.empty(block.rows, block.dtype), set())
        for i in block.leaves.keys() - arrived:
            block.put(buffer, i, None)
        row = block.reduce(buffer)
        self._sums[b] = self._sums[b].add_(row) if b in self._sums else row
