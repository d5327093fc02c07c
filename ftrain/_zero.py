"""Structural zeros, and reading a tree of gradients that may hold them."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from . import _torch
from ._messages import describe, listing
from ._paths import Index


@dataclass(frozen=True)
class Zero:
    """The gradient of a leaf that the loss did not reach. It has no storage.

    It takes part in sums and scalings as zero would, so trees of gradients can be added and averaged.

    >>> (Zero() / 2 + torch.ones(2), -Zero())
    (tensor([1., 1.]), Zero())
    """

    def __add__(self, other: Any) -> Any:
        return other

    def __sub__(self, other: Any) -> Any:
        return -other

    def __mul__(self, other: Any) -> Self:
        return self

    def __neg__(self) -> Self:
        return self

    __radd__ = __rsub__ = __add__
    __rmul__ = __truediv__ = __mul__


def read_gradients(index: Index, grads: Any, like: Sequence[Tensor]) -> dict[int, Tensor]:
    """The gradients that are there, by leaf number, checked against the weights `like`."""

    def check(i: int, grad: Any) -> bool:
        if grad is None or isinstance(grad, Zero):
            return False
        weight = like[i]
        if not isinstance(grad, Tensor) or grad.shape != weight.shape or _kind(grad.dtype) != _kind(weight.dtype):
            raise ValueError(
                f"The gradient of {index.paths[i]!r} is {describe(grad)}, but the leaf is {describe(weight)}. "
                "Give a tensor of the leaf's shape and kind, or None."
            )
        if grad.device != weight.device:
            raise ValueError(
                f"The gradient of {index.paths[i]!r} is on {grad.device}, but the leaf is on {weight.device}. "
                "Move it there."
            )
        return True

    def untie(i: int, values: list[Any]) -> Tensor | None:
        shares = list({id(grad): grad for grad in values if check(i, grad)}.values())
        if len(shares) > 1 and (_torch.transform_level() or _are_copies(shares)):
            raise ValueError(
                f"{listing(index.names[i])} are one tied leaf, and their gradients could be copies of the whole or "
                "shares of it. Give the whole gradient under one name, and None under the others."
            )
        return functools.reduce(operator.add, shares) if shares else None

    return {i: grad for i, grad in enumerate(index.flatten(grads, "the gradients", untie)) if check(i, grad)}


def _kind(dtype: torch.dtype) -> tuple[bool, bool]:
    return dtype.is_floating_point, dtype.is_complex


def _are_copies(tensors: list[Tensor]) -> bool:
    first = tensors[0]
    return bool(first.any() and first.isfinite().all()) and all(torch.equal(first, other) for other in tensors[1:])
