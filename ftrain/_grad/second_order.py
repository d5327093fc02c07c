"""Decomposes the fused kernels whose second derivative is wrong or missing, so that meta-gradients are correct."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

_WEIGHT_POSITIONS: dict[Any, int] = {
    F.batch_norm: 3,
    F.instance_norm: 3,
    F.layer_norm: 2,
    torch.batch_norm: 1,
    torch.instance_norm: 1,
    torch.layer_norm: 2,
}


class SecondOrder(TorchFunctionMode):
    """Wraps a forward pass whose gradients will be differentiated again, to work around three torch behaviours.

    - Under vmap, the gradient of a norm layer's weight treats the mean and variance as constants.
    - The gradient of `weight_norm` treats the norm as a constant.
    - Fused attention has no second derivative.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name.endswith("_norm") and func in _WEIGHT_POSITIONS:
            return _normalized_then_scaled(func, args, kwargs)
        if name == "_weight_norm":
            return _weight_norm(*args, **kwargs)
        if name in ("scaled_dot_product_attention", "multi_head_attention_forward"):
            with sdpa_kernel(SDPBackend.MATH):
                return func(*args, **kwargs)
        return func(*args, **kwargs)


def _normalized_then_scaled(func: Callable[..., Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    """Call the norm `func` without its weight and bias, then apply both as separate operators."""
    args, kwargs, affine = list(args), dict(kwargs), []
    for position, name in enumerate(("weight", "bias"), _WEIGHT_POSITIONS[func]):
        if position < len(args):
            value, args[position] = args[position], None
        else:
            value, kwargs[name] = kwargs.get(name), None
        affine.append(value)
    normalized = func(*args, **kwargs)
    trailing = () if func.__name__ == "layer_norm" else (1,) * (normalized.ndim - 2)
    weight, bias = (None if value is None else value.view(*value.shape, *trailing) for value in affine)
    scaled = normalized if weight is None else normalized * weight
    return (scaled if bias is None else scaled + bias).to(normalized.dtype)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))
