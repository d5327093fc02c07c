"""Casts a float32 weight to half precision once for a pass, however often the pass uses it, as a cell in a loop does.

Otherwise each use would save a copy of its own for the backward pass. Autocast's cache would do this too. But it also
serves a stale cast of an input that the loss has edited, and a cast without a graph once `no_grad` has made one.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._base import internals

CASTING = frozenset({"linear", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"})
"""The functions that get cached casts. Autocast would cast all their weights."""


class CastCache:
    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.weights, self._casts = weights, dict[tuple[int, torch.dtype], Tensor]()

    def cast(self, value: Any) -> Any:
        """What autocast would make of `value`, if that is a trained float32 weight. Otherwise `value` itself."""
        if id(value) not in self._ids or value.dtype != torch.float32 or not value.requires_grad:
            return value
        device_type, is_nested = value.device.type, internals.transform_level() > max(internals.level_of(value), 0)
        has_autocast = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
        if is_nested or not has_autocast or not torch.is_grad_enabled():
            return value
        if (key := (id(value), torch.get_autocast_dtype(device_type))) not in self._casts:
            self._casts[key] = value.to(key[1])
        return self._casts[key]

    def clear(self) -> None:
        """After the forward pass, so that the backward pass frees each cast when it is done with it."""
        self._casts.clear()

    @cached_property
    def _ids(self) -> set[int]:
        return set(map(id, self.weights))
