"""`Zero`, the symbolic zero gradient, and validation of the gradient trees that users pass in."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from .errors import describe, listing
from .modes import is_transformed
from .paths import Index


@dataclass(frozen=True)
class Zero:
    """The gradient of a weight that the loss doesn't depend on, where PyTorch has `.grad = None`. It has no storage.

    `Zero` acts as 0 in addition and scaling, so trees of gradients can be added and averaged.

    Examples:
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


@dataclass(frozen=True)
class GradientSpec:
    """The shape, device and kind that each leaf's gradient must have. A real leaf accepts any floating-point dtype."""

    shapes: list[tuple[int, ...]]
    kinds: list[tuple[torch.device, bool]]
    """For each leaf, its device and whether it is complex."""

    @functools.cached_property
    def _distinct_devices_and_kinds(self) -> set[tuple[torch.device, bool]]:
        return set(self.kinds)

    def matches_dense(self, grads: list[Any]) -> bool:
        """Fast path: whether all leaves are real and on one device, and each has a valid dense gradient."""
        try:
            kinds = set(map(_DTYPE_DEVICE_LAYOUT, grads))
        except AttributeError:
            return False
        return (
            len(self._distinct_devices_and_kinds) == 1
            and all(
                dtype.is_floating_point and (device, False) == self.kinds[0] and layout is torch.strided
                for dtype, device, layout in kinds
            )
            and [grad.shape for grad in grads] == self.shapes
        )


_DTYPE_DEVICE_LAYOUT = operator.attrgetter("dtype", "device", "layout")


def read_gradients(index: Index, grads: Any, expected: GradientSpec) -> dict[int, Tensor]:
    """Validate a tree of gradients, and return them as dense tensors by leaf id, omitting None and `Zero`.

    The gradients under a tied leaf's paths are summed. If they are equal but distinct tensors, they could be copies of
    the total or terms of it, and an error is raised.
    """

    def read(i: int, grad: Any) -> Tensor | None:
        shape, (device, is_complex) = expected.shapes[i], expected.kinds[i]
        if (
            isinstance(grad, Tensor)
            and grad.shape == shape
            and (grad.is_complex if is_complex else grad.is_floating_point)()
        ):
            if grad.device != device:
                raise ValueError(
                    f"The gradient of {index.paths[i]!r} is on {grad.device}, but the leaf is on {device}. "
                    "Move it there."
                )
            return grad if grad.layout is torch.strided else grad.to_dense()
        if grad is None or isinstance(grad, Zero):
            return None
        raise ValueError(
            f"The gradient of {index.paths[i]!r} is {describe(grad)}. Give a "
            f"{'complex' if is_complex else 'floating-point'} tensor of the leaf's shape {tuple(shape)}, or None."
        )

    def untie(i: int, values: list[Any]) -> Tensor | None:
        distinct = {id(value): read(i, value) for value in values}
        shares = [grad for grad in distinct.values() if grad is not None]
        if len(shares) > 1 and (is_transformed() or _are_copies(shares)):
            raise ValueError(
                f"{listing(index.names[i])} are one tied leaf, and their gradients could be copies of the whole or "
                "shares of it. Give the whole gradient under one name, and None under the others."
            )
        return functools.reduce(operator.add, shares) if shares else None

    given = index.flatten(grads, "the gradients", untie)
    if expected.matches_dense(given):
        return dict(enumerate(given))
    return {i: grad for i, value in enumerate(given) if (grad := read(i, value)) is not None}


def _are_copies(tensors: list[Tensor]) -> bool:
    """Whether the tensors are all equal, finite and not all zeros."""
    first = tensors[0]
    return bool(first.any() and first.isfinite().all()) and all(torch.equal(first, other) for other in tensors[1:])
