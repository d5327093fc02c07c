"""Lays a group's gradients out in rows, as its weights are, one chunk at a time."""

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
from .._state.flat_group import BLOCK, FlatGroup

_KEPT = 1 << 20
"""The first chunk has the smallest leaves. Up to this many values, its buffer and its views are kept for reuse.

That is for a CPU only. A GPU may still be reading the buffer when an update on another stream takes it.
"""
_SHORTEST_RUN = 3
"""From this many neighbours of one shape, joining their gradients costs no more than copying each."""


class StagingBuffer:
    """A buffer for the first chunk, and the views through which it is filled. Its padding stays zero."""

    def __init__(self, group: FlatGroup, dtype: torch.dtype) -> None:
        self.flat = torch.zeros(group.chunk_rows[0], BLOCK, dtype=dtype, device=group.device)
        first_chunk = zip(group.leaves, group.offsets[: len(group.chunks[0])])
        values, width = (torch.view_as_complex(self.flat.view(-1, 2)), 2) if group.is_complex else (self.flat, 1)
        self.views = [values.as_strided(leaf.shape, leaf.strides, start // width) for leaf, start in first_chunk]
        self.singles: list[int] = []
        self.joins: list[tuple[slice, Tensor]] = []
        """Runs of alike leaves, each with the tensor that their gradients are joined in."""
        self.targets: list[Tensor] = []
        self.staged: list[Tensor] = []
        """A run that is padded or permuted is joined outside the buffer, and then copied to its target."""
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
    """One update's gradients for a group, with zeros for the missing ones. They stay half if they all came so."""

    def __init__(self, group: FlatGroup, grads: Sequence[Tensor | None]) -> None:
        self.group, self.grads = group, grads
        half = group.half
        self.dtype = half if half and {grad.dtype for grad in grads if grad is not None} <= {half} else group.dtype
        self._zero = constant(0.0, self.dtype, group.device)
        self._staging: StagingBuffer | None = None
        is_kept = group.device_type == "cpu" and group.chunk_rows[0] * BLOCK <= _KEPT
        self.first = self._staged_first_chunk() if is_kept else self._gathered(0)

    def __getitem__(self, chunk: int) -> Tensor:
        """One chunk's rows, which may be a view of a gradient. Only the first chunk is kept between the two passes."""
        return self._gathered(chunk) if chunk else self.first

    def release(self) -> None:
        """Offer the staging buffer to the next update."""
        if self._staging:
            _idle_staging.setdefault(self.group, {})[self.dtype] = self._staging

    def _staged_first_chunk(self) -> Tensor:
        taken = _idle_staging.get(self.group, {}).pop(self.dtype, None)  # so that no other thread has it
        self._staging = taken or StagingBuffer(self.group, self.dtype)
        return self._staging.fill(self.grads, self._zero)

    def _gathered(self, chunk: int) -> Tensor:
        run = self.group.chunks[chunk]
        if len(run) == 1 and (grad := self.grads[run[0]]) is not None and self._is_rows(grad, run[0]):
            return grad.view(-1, BLOCK)
        pieces, paddings = [], _paddings(self.dtype, self.group.device)
        for k in run:
            grad, leaf = self.grads[k], self.group.leaves[k]
            if grad is None:
                pieces.append(self._zero.expand(leaf.size))
            else:
                pieces.append(real(grad.permute(leaf.order) if leaf.order else grad))
            if leaf.size % BLOCK:
                pieces.append(paddings[-leaf.size % BLOCK])
        return internals.concatenate(pieces).to(self.dtype).resolve_neg().contiguous().view(-1, BLOCK)

    def _is_rows(self, grad: Tensor, k: int) -> bool:
        leaf = self.group.leaves[k]
        is_whole = leaf.size > 0 and not leaf.size % BLOCK and not leaf.order
        return is_whole and grad.dtype is self.dtype and grad.is_contiguous() and not grad.is_neg()


@functools.cache
def _paddings(dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Zeros of each length below a row's. Being contiguous, they cost a GPU no launch of their own."""
    row = torch.zeros(BLOCK, dtype=dtype, device=device)
    return [row[:length] for length in range(BLOCK)]
