"""The trust ratio, which sizes a leaf's step by the norm of its weights."""

import torch
from torch import Tensor

from ..._tensors import root


def trust_ratio(param: Tensor, direction: Tensor, coefficient: Tensor, eps: Tensor | float = 0.0) -> Tensor:
    """`coefficient * |param| / (|direction| + eps)`. It is 1 if a norm is 0, or (`no_trust`) the coefficient."""
    size, length = root(param.square().sum()), root(direction.square().sum())
    adapts = (size > 0) & (length > 0) & (coefficient > 0)
    return torch.where(adapts, coefficient * size / torch.where(adapts, length + eps, 1.0), 1.0)
