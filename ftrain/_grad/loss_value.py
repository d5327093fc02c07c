"""Reads what a loss function returns."""

from typing import Any

import torch
from torch import Tensor

from .._base.errors import describe
from .._state.sharding import full_tensor


def read_loss(result: Any, scalar_device: torch.device) -> tuple[Tensor | None, Any]:
    """The loss, as a 0-d tensor in float32 at least, and `aux`."""
    if type(result) is Tensor and result.dtype is torch.float32 and not result.ndim:
        return result, None
    loss, aux = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if loss is None:
        return None, aux
    if type(loss) is int and loss == 0:  # the sum of no terms
        return torch.zeros((), device=scalar_device), aux
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        if isinstance(loss, Tensor):
            remedy = (
                "Reduce it with .mean() or .sum()." if loss.numel() != 1 else "Make it a real floating-point value."
            )
        elif isinstance(loss, float):
            remedy = "Return the tensor itself, without .item() or float()."
        else:
            remedy = "Pick the loss out of it, and return anything else as aux."
        error = ValueError if isinstance(loss, Tensor) else TypeError
        raise error(
            f"loss_fn must return a scalar tensor, (scalar, aux) or None, but the loss is {describe(loss)}. {remedy}"
        )
    return full_tensor(loss).reshape(()).to(torch.promote_types(loss.dtype, torch.float32)), aux
