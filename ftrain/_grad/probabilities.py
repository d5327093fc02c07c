"""`BCELoss` under mixed precision, which CUDA's autocast refuses.

In fp16 a sigmoid rounds to 1 from a logit of 8.3 on, and in bf16 from 6.2. The loss's gradient then overflows at any
scale, or vanishes. So the loss runs in float32, on a sigmoid that is taken again from the logits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._base import internals
from .._base.modes import without_autocast
from .._base.tensors import HALF_DTYPES

SIGMOIDS = ("sigmoid", "special_expit")
CROSS_ENTROPY = "binary_cross_entropy"
_RESHAPES = ("ViewBackward", "ReshapeAliasBackward", "SqueezeBackward", "UnsqueezeBackward", "SelectBackward")


class _Origin(NamedTuple):
    logits: Tensor
    writes: int
    node: object


class Probabilities:
    """Knows the logits of one pass's half-precision sigmoids, each for as long as the loss holds the sigmoid."""

    def __init__(self) -> None:
        self._origins = WeakIdKeyDictionary()

    def note(self, logits: Tensor, result: Tensor) -> Tensor:
        if result.dtype in HALF_DTYPES and result.grad_fn:
            self._origins[result] = _Origin(logits, internals.writes(logits), result.grad_fn)
        return result

    def cross_entropy(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with without_autocast():
            return func(*map(self._widened, args), **{name: self._widened(value) for name, value in kwargs.items()})

    def _widened(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.dtype not in HALF_DTYPES:
            return value
        sigmoid = value if (base := internals.base_of(value)) is None else base
        origin, node = self._origins.get(sigmoid), value.grad_fn
        while node and node.name().startswith(_RESHAPES):
            node = node.next_functions[0][0]
        if not origin or node is not origin.node or value.numel() != sigmoid.numel():
            return value.float()
        is_watched = any(internals.gradient_hooks(tensor) or tensor.retains_grad for tensor in (value, sigmoid))
        if is_watched or internals.writes(origin.logits) != origin.writes or internals.was_written(sigmoid):
            return value.float()
        return torch.sigmoid(origin.logits.float()).reshape(value.shape)
