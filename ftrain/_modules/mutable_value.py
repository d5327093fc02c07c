"""`MutableValue`: a plain attribute's value, in the form in which it travels among a state's buffers."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np
import optree
import torch
from torch import Tensor, nn

from .. import tree
from .._base.errors import describe
from .._base.paths import register_node

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size, set, frozenset)


@dataclass(frozen=True, eq=False)
class Skeleton:
    """All of a value but its tensors."""

    treespec: optree.PyTreeSpec
    constants: tuple[Any, ...]
    """For each leaf, a number, None or the like, or the class `Tensor` where a tensor goes."""

    @cached_property
    def _key(self) -> tuple[Any, ...]:
        """Tells 1 from 1.0 and True, and makes NaN equal to itself."""
        keys = ((c.dtype, c.shape, c.tobytes()) if type(c) is np.ndarray else repr(c) for c in self.constants)
        return self.treespec, *keys

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Skeleton) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


@dataclass(frozen=True, eq=False)
class MutableValue:
    """A pytree node whose leaves are the value's tensors. It shares no container or array with the value."""

    skeleton: Skeleton
    tensors: tuple[Tensor, ...]

    @classmethod
    def of(cls, value: Any, path: str) -> Self:
        if fault := why_not_mutable(value):
            raise TypeError(
                f"A state can't carry the mutable attribute {path!r}, since it holds {fault}. Keep tensors, numbers, "
                "strings, NumPy arrays and None there, in tuples, lists and dicts."
            )
        leaves, treespec = tree.flatten(value, none_is_leaf=True)
        constants = tuple(Tensor if isinstance(leaf, Tensor) else copy.copy(leaf) for leaf in leaves)
        return cls(Skeleton(treespec, constants), tuple(leaf for leaf in leaves if isinstance(leaf, Tensor)))

    def value(self) -> Any:
        """The value, in new containers, around these very tensors."""
        tensors, skeleton = iter(self.tensors), self.skeleton
        return skeleton.treespec.unflatten(next(tensors) if c is Tensor else copy.copy(c) for c in skeleton.constants)

    def map(self, function: Callable[[Tensor], Tensor]) -> "MutableValue":
        return MutableValue(self.skeleton, tuple(map(function, self.tensors)))

    def clone(self) -> "MutableValue":
        return self.map(Tensor.clone)


Buffers: TypeAlias = dict[str, Any]
"""By path, the modules' buffers as tensors, and their mutable attributes as `MutableValue`s."""


def why_not_mutable(value: Any) -> str | None:
    """Describe the first thing in `value` that a `MutableValue` can't hold, if there is one."""
    for leaf in tree.leaves(value):
        if isinstance(leaf, nn.Parameter):
            return "a parameter"
        is_numpy = (type(leaf) is np.ndarray or isinstance(leaf, np.generic)) and leaf.dtype.kind in "biufc"
        if not (isinstance(leaf, Tensor) or type(leaf) in _CONSTANTS or is_numpy):
            return describe(leaf)
    return None


def attributes_among(buffers: Mapping[str, Any]) -> dict[str, MutableValue]:
    if MutableValue not in set(map(type, buffers.values())):
        return {}
    return {path: value for path, value in buffers.items() if type(value) is MutableValue}


def split_tensors(buffers: Buffers) -> tuple[dict[str, Tensor], dict[str, Skeleton]]:
    """Every tensor by a key of its own, and the attributes' skeletons by path. `join_tensors` is the inverse."""
    if not (attributes := attributes_among(buffers)):
        return buffers, {}
    tensors = {path: buffer for path, buffer in buffers.items() if path not in attributes}
    for path, attribute in attributes.items():
        tensors.update(zip(_keys(path, attribute.skeleton), attribute.tensors))
    return tensors, {path: attribute.skeleton for path, attribute in attributes.items()}


def join_tensors(tensors: dict[str, Tensor], skeletons: Mapping[str, Skeleton]) -> Buffers:
    buffers: Buffers = dict(tensors)
    for path, skeleton in skeletons.items():
        buffers[path] = MutableValue(skeleton, tuple(map(buffers.pop, _keys(path, skeleton))))
    return buffers


def _keys(path: str, skeleton: Skeleton) -> Sequence[str]:
    return [f"{path}[{k}]" for k, constant in enumerate(skeleton.constants) if constant is Tensor]


register_node(
    MutableValue,
    lambda value: ({str(k): tensor for k, tensor in enumerate(value.tensors)}, value.skeleton),
    lambda tensors, skeleton: MutableValue(skeleton, tuple(tensors.values())),
)
