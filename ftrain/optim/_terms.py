"""The terms that the equations of many optimizers share."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._base.tensors import safe_sqrt
from .._optim_core.stage import Slots


def zeros(param: Tensor, *names: str) -> dict[str, Tensor]:
    """Slots that start at 0."""
    return {name: torch.zeros_like(param) for name in names}


def decay_coefficient(h: Mapping[str, Any], decoupled: bool) -> Tensor:
    """What `decayed` takes."""
    return 1 - h["lr"] * h["weight_decay"] if decoupled else h["weight_decay"]


def decayed(
    grad: Tensor, param: Tensor, coefficient: Tensor, maximize: bool, decoupled: bool = False
) -> tuple[Tensor, Tensor]:
    """The gradient to descend and the weights to move, with the weight decay in one or the other."""
    grad = -grad if maximize else grad
    return (grad, coefficient * param) if decoupled else (grad + coefficient * param, param)


def moment_coefficients(beta1: Tensor, beta2: Tensor) -> dict[str, Tensor]:
    """What `moments` takes."""
    return {"intake1": 1 - beta1, "intake2": 1 - beta2, "beta2": beta2}


def moments(grad: Tensor, slots: Slots, c: Slots) -> dict[str, Tensor]:
    """Adam's moving averages of the gradient and of its square."""
    return {
        "exp_avg": slots["exp_avg"] + c["intake1"] * (grad - slots["exp_avg"]),
        "exp_avg_sq": c["beta2"] * slots["exp_avg_sq"] + c["intake2"] * grad * grad,
    }


def norm(tensor: Tensor) -> Tensor:
    """Of all its values, with the derivative 0 at 0."""
    return safe_sqrt(tensor.square().sum())


def trust_ratio(size: Tensor, length: Tensor, coefficient: Tensor, eps: Tensor | float = 0.0) -> Tensor:
    """`coefficient * size / (length + eps)` from the norms of weights and of a direction, or 1 if any of them is 0."""
    adapts = (size > 0) & (length > 0) & (coefficient > 0)
    return torch.where(adapts, coefficient * size / torch.where(adapts, length + eps, 1.0), 1.0)
