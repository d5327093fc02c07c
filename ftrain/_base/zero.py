"""Structural zeros, and reading a tree of gradients that may hold them."""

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


@dataclass(frozen=True)
class GradientSpec:
    """What each leaf's gradient must be like. Any floating-point dtype will do for a real leaf."""

    shapes: list[tuple[int, ...]]
    places: list[tuple[torch.device, bool]]
    """The device, and whether the leaf is complex."""

    @functools.cached_property
    def _distinct_places(self) -> set[tuple[torch.device, bool]]:
        return set(self.places)

    def plainly_met_by(self, grads: list[Any]) -> bool:
        """A quick test for the usual case: real leaves on one device, each with a dense gradient."""
        try:
            kinds = set(map(_KIND, grads))
        except AttributeError:
            return False
        return (
            len(self._distinct_places) == 1
            and all(
                d.is_floating_point and (at, False) == self.places[0] and how is torch.strided for d, at, how in kinds
            )
            and [grad.shape for grad in grads] == self.shapes
        )


_KIND = operator.attrgetter("dtype", "device", "layout")


def read_gradients(index: Index, grads: Any, expected: GradientSpec) -> dict[int, Tensor]:
    """The gradients that are there, checked and dense, by leaf number."""

    def read(i: int, grad: Any) -> Tensor | None:
        shape, (device, is_complex) = expected.shapes[i], expected.places[i]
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
    if expected.plainly_met_by(given):
        return dict(enumerate(given))
    return {i: grad for i, value in enumerate(given) if (grad := read(i, value)) is not None}


def _are_copies(tensors: list[Tensor]) -> bool:
    first = tensors[0]
    return bool(first.any() and first.isfinite().all()) and all(torch.equal(first, other) for other in tensors[1:])
