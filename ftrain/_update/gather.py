"""Lays a group's gradients out in rows, as its weights are, one window at a time."""

import functools
import weakref
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from .. import _torch
from .._state.group import BLOCK, Group
from .._tensors import constant, real

_KEPT = 1 << 20
"""The first window has the smallest leaves. Up to this many values, its buffer and its views are kept for reuse.

That is for a CPU only. A GPU may still be reading the buffer when an update on another stream takes it.
"""

_Tray: TypeAlias = tuple[Tensor, list[Tensor]]
_trays: weakref.WeakKeyDictionary[Group, dict[torch.dtype, _Tray]] = weakref.WeakKeyDictionary()


class Rows:
    """One update's gradients for a group, with zeros for the missing ones. They stay half if they all came so."""

    def __init__(self, group: Group, grads: Sequence[Tensor | None]) -> None:
        self.group, self.grads = group, grads
        dtypes = {grad.dtype for grad in grads if grad is not None}
        self.dtype = group.half if group.half and dtypes <= {group.half} else group.dtype
        self._zero = constant(0.0, self.dtype, group.device)
        self._tray: _Tray | None = None
        is_kept = group.device.type == "cpu" and group.window_rows[0] * BLOCK <= _KEPT
        self._first = self._on_tray() if is_kept else self._gathered(0)

    def __getitem__(self, window: int) -> Tensor:
        """It may be a view of a gradient: don't write to it. Only the first is kept between the two passes."""
        return self._gathered(window) if window else self._first

    def release(self) -> None:
        """Offer the first window's buffer to the next update."""
        if self._tray:
            _trays.setdefault(self.group, {})[self.dtype] = self._tray

    def _on_tray(self) -> Tensor:
        group = self.group
        self._tray = _trays.get(group, {}).pop(self.dtype, None)  # taken, so that no other thread has it
        if self._tray is None:
            flat = torch.zeros(group.window_rows[0], BLOCK, dtype=self.dtype, device=group.device)
            self._tray = flat, group.views(flat, len(group.windows[0]))
        flat, views = self._tray
        _torch.copy_all(views, [self._zero.expand_as(v) if g is None else g for v, g in zip(views, self.grads)])
        return flat

    def _gathered(self, window: int) -> Tensor:
        pieces, paddings = [], _paddings(self.dtype, self.group.device)
        for k in self.group.windows[window]:
            grad, leaf = self.grads[k], self.group.leaves[k]
            if grad is None:
                pieces.append(self._zero.expand(leaf.size))
            else:
                pieces.append(real(grad.permute(leaf.order) if leaf.order else grad))
            if leaf.size % BLOCK:
                pieces.append(paddings[-leaf.size % BLOCK])
        return _torch.concatenate(pieces).to(self.dtype).resolve_neg().contiguous().view(-1, BLOCK)


@functools.cache
def _paddings(dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Zeros of each length below a row's. Being contiguous, they cost a GPU no launch of their own."""
    row = torch.zeros(BLOCK, dtype=dtype, device=device)
    return [row[:length] for length in range(BLOCK)]
