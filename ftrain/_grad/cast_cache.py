"""Keeps one half-precision copy of a float32 weight that a pass uses many times, as a cell in a loop does.

Otherwise each use would save a copy of its own for the backward pass. Autocast's cache would keep one too. But it sums
the uses' gradients in half precision, and serves a stale cast of an input that the loss has edited.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._base import internals
from .._base.modes import is_tracing

CASTING = frozenset({"linear", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"})
"""The functions that get cached casts. Autocast would cast all their weights."""


class CastCache:
    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.weights, self._casts = weights, dict[tuple[int, torch.dtype], Tensor]()

    def cast(self, value: Any) -> Any:
        """What autocast would make of `value`, if that is a float32 matrix among the weights. Otherwise `value` itself.

        Each result has its own node in the graph, and the memory of the first.
        """
        if id(value) not in self._ids or value.dtype != torch.float32 or value.ndim < 2 or is_tracing():
            return value
        device_type = value.device.type
        if not (torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)):
            return value
        cast = value.to(torch.get_autocast_dtype(device_type))
        with internals.outside_transforms():
            if type(plain := torch.func.debug_unwrap(cast)) is Tensor:
                plain.data = self._casts.setdefault((id(value), cast.dtype), plain.detach())
        return cast

    def clear(self) -> None:
        """After the forward pass, so that the backward pass frees each cast when it is done with it."""
        self._casts.clear()

    @cached_property
    def _ids(self) -> set[int]:
        return set(map(id, self.weights))
