"""Splits a step's arguments into the tensors that a trace takes, and everything else, which it is made for."""

import enum
import functools
import random
import types
from collections import deque
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import tree
from .._base.containers import attributes
from .._base.errors import describe
from .._state.train_state import TrainState

BY_IDENTITY = (nn.Module, type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType, functools.partial)
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_PLAIN = frozenset({int, bool, str, bytes, type(None)})


class Signature:
    """`key` is equal for two values if one trace serves both, given their `tensors`."""

    def __init__(self, value: Any) -> None:
        self.tensors: list[Tensor] = []
        self.objects: list[Any] = []
        """The modules, functions and classes in the value, which the key knows by identity alone."""
        self._seen: dict[int, int] = {}
        self.key = self._key(value)

    def _key(self, value: Any) -> Hashable:
        kind: Any = type(value)
        if kind is Tensor and id(value) not in self._seen and is_plain(value):  # the usual case first
            return self._add_tensor(value)
        if kind is tuple or kind is list:
            return kind, *map(self._key, value)
        if kind in _PLAIN:
            return kind, value
        if kind is dict:
            return kind, *value, *map(self._key, value.values())
        if id(value) in self._seen:
            return self._seen[id(value)]
        if isinstance(value, Tensor):
            _check_plain(value)
            return self._add_tensor(value)
        if isinstance(value, BY_IDENTITY):
            self.objects.append(value)
            return value
        if isinstance(value, float | complex | np.generic | slice):
            return kind, repr(value)  # 0.0 equals -0.0, and a NaN doesn't equal itself
        self._seen[id(value)] = len(self._seen)
        if isinstance(value, TrainState):
            leaves, structure = tree.flatten(value)
            return structure, self._key(leaves)
        if isinstance(value, (*GENERATORS, Iterator)):
            raise TypeError(
                f"With jit=True an argument can't be {describe(value)}: what one call took from it would serve every "
                'step. Take the values outside and pass them as tensors, or use jit="auto".'
            )
        self.objects.append(kind)
        if isinstance(value, dict | tuple | list | deque | set | frozenset):
            return (
                kind,
                self._key(dict(value) if isinstance(value, dict) else list(value)),
                self._key(attributes(value)),
            )
        if attributes(value):
            return kind, self._key(attributes(value))
        if isinstance(value, Hashable) and (kind.__hash__ is not object.__hash__ or _is_constant(value)):
            return kind, value
        raise TypeError(
            f"With jit=True an argument can't be {describe(value)}: its contents would be fixed in the trace. Pass "
            'tensors (torch.as_tensor converts an array), or use jit="auto".'
        )

    def _add_tensor(self, tensor: Tensor) -> Hashable:
        self._seen[id(tensor)] = len(self._seen)
        self.tensors.append(tensor)
        return of_tensor(tensor)


def of_tensor(tensor: Tensor) -> Hashable:
    """What compiled code takes for granted about an input."""
    order = (tensor.stride(), tensor.is_conj(), tensor.is_neg()) if tensor.layout is torch.strided else tensor.layout
    return tensor.shape, order, tensor.dtype, tensor.device, tensor.requires_grad


def is_plain(tensor: Tensor) -> bool:
    """Whether compiled code, which knows only an address and strides, would read the tensor's values rightly."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and not tensor.is_conj() and not tensor.is_neg()


def _check_plain(tensor: Tensor) -> None:
    if not is_plain(tensor) or type(tensor) not in (Tensor, nn.Parameter):
        raise TypeError(
            "With jit=True an argument can't be a tensor that is sparse, nested, lazily conjugated or of a subclass. "
            'Pass a plain one, from .to_dense(), .clone() or .as_subclass(torch.Tensor), or use jit="auto".'
        )


def _is_constant(value: Any) -> bool:
    """Whether an object has no hidden state: true for a dtype or a sentinel, false for a generator or an iterator."""
    return not any(hasattr(value, name) for name in ("__next__", "get_state", "bit_generator", "getstate"))
