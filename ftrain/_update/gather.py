"""Gathers a group's gradients into the row layout of its flat buffers, one chunk at a time."""

import functools
import types
import weakref
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from .._base import internals
from .._base.tensors import constant, real
from .._state.flat_group import FlatGroup
from .._state.slots import BLOCK

_KEPT = 1 << 20
"""The first chunk, which has the smallest leaves, reuses a staging buffer if it has at most this many elements.

CPU only: a GPU may still be reading the buffer when an update on another stream takes it.
"""
_SHORTEST_RUN = 3
"""For at least this many adjacent leaves of one shape, one `torch.cat` costs no more than a copy per gradient."""


class StagingBuffer:
    """A reusable buffer for the first chunk's gradients, with a view for each leaf. The padding stays zero."""

    def __init__(self, group: FlatGroup, dtype: torch.dtype) -> None:
        self.flat = torch.zeros(group.chunk_rows[0], BLOCK, dtype=dtype, device=group.device)
        first_chunk = zip(group.leaves, group.offsets[: len(group.chunks[0])])
        values, width = (torch.view_as_complex(self.flat.view(-1, 2)), 2) if group.is_complex else (self.flat, 1)
        self.views = [values.as_strided(leaf.shape, leaf.strides, start // width) for leaf, start in first_chunk]
        self.singles: list[int] = []
        self.joins: list[tuple[slice, Tensor]] = []
        """Runs of leaves with equal shape and strides, each with the output tensor for its `torch.cat`."""
        self.targets: list[Tensor] = []
        self.staged: list[Tensor] = []
        """Temporaries for padded or permuted runs, which are concatenated here and then copied to `targets`."""
        for _, alike in groupby(group.chunks[0], lambda k: (group.leaves[k].shape, group.leaves[k].strides)):
            run = list(alike)
            first = self.views[run[0]]
            if len(run) < _SHORTEST_RUN or not first.ndim or not first.numel():
                self.singles += run
                continue
            stride = self.views[run[1]].storage_offset() - first.storage_offset()
            stacked = first.as_strided((len(run), *first.shape), (stride, *first.stride()))
            if not stacked.is_contiguous():
                self.targets.append(stacked)
                self.staged.append(stacked := stacked.new_empty(stacked.shape))
            self.joins.append((slice(run[0], run[-1] + 1), stacked.flatten(0, 1)))
        self.targets += [self.views[k] for k in self.singles]

    def fill(self, grads: Sequence[Any], zero: Tensor) -> Tensor:
        if types.NoneType in set(map(type, grads)):
            grads = [zero.expand_as(view) if grad is None else grad for view, grad in zip(self.views, grads)]
        for run, joined in self.joins:
            torch.cat(grads[run], out=joined)  # type: ignore[arg-type]
        if self.targets:
            internals.copy_all(self.targets, [*self.staged, *map(grads.__getitem__, self.singles)])
        return self.flat


_idle_staging: weakref.WeakKeyDictionary[FlatGroup, dict[torch.dtype, StagingBuffer]] = weakref.WeakKeyDictionary()


class GradientRows:
    """A group's gradients as rows, with zeros for missing gradients. They stay in half precision if all are half."""

    def __init__(self, group: FlatGroup, grads: Sequence[Tensor | None]) -> None:
        self.group, self.grads = group, grads
        half = group.half
        self.dtype = half if half and {grad.dtype for grad in grads if grad is not None} <= {half} else group.dtype
        self._zero = constant(0.0, self.dtype, group.device)
        self._staging: StagingBuffer | None = None
        is_kept = group.device_type == "cpu" and group.chunk_rows[0] * BLOCK <= _KEPT
        self.first = self._staged_first_chunk() if is_kept else self._gathered(0)

    def __getitem__(self, chunk: int) -> Tensor:
        """One chunk's rows, possibly a view of a gradient. Only chunk 0 is cached between the norm and the update."""
        return self._gathered(chunk) if chunk else self.first

    def release(self) -> None:
        """Return the staging buffer to the cache, for the next update to reuse."""
        if self._staging:
            _idle_staging.setdefault(self.group, {})[self.dtype] = self._staging

    def _staged_first_chunk(self) -> Tensor:
        taken = _idle_staging.get(self.group, {}).pop(self.dtype, None)  # popped, so no other thread can use it
        self._staging = taken or StagingBuffer(self.group, self.dtype)
        return self._staging.fill(self.grads, self._zero)

    def _gathered(self, chunk: int) -> Tensor:
        run = self.group.chunks[chunk]
        if len(run) == 1 and (grad := self.grads[run[0]]) is not None and self._is_rows(grad, run[0]):
            return grad.view(-1, BLOCK)
        segments, paddings = [], _paddings(self.dtype, self.group.device)
        for k in run:
            grad, leaf = self.grads[k], self.group.leaves[k]
            if grad is None:
                segments.append(self._zero.expand(leaf.size))
            else:
                segments.append(real(grad.permute(leaf.order) if leaf.order else grad))
            if leaf.size % BLOCK:
                segments.append(paddings[-leaf.size % BLOCK])
        return internals.concatenate(segments).to(self.dtype).resolve_neg().contiguous().view(-1, BLOCK)

    def _is_rows(self, grad: Tensor, k: int) -> bool:
        """Whether `grad`, of the leaf at position `k`, can be viewed as rows without a copy."""
        leaf = self.group.leaves[k]
        fills_rows = leaf.size > 0 and not leaf.size % BLOCK and not leaf.order
        return fills_rows and grad.dtype is self.dtype and grad.is_contiguous() and not grad.is_neg()


@functools.cache
def _paddings(dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Zero vectors of each length below `BLOCK`. They are contiguous, so they need no extra kernel launch on a GPU."""
    row = torch.zeros(BLOCK, dtype=dtype, device=device)
    return [row[:length] for length in range(BLOCK)]
