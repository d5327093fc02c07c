"""Splits a step's arguments into the tensors that a trace takes, and everything else, which it is made for."""

import enum
import functools
import types
from collections import deque
from collections.abc import Hashable
from typing import Any

import numpy as np
from torch import Tensor, nn

from .._messages import describe
from .._tensors import attributes

BY_IDENTITY = (nn.Module, type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType, functools.partial)
_PLAIN = frozenset({int, bool, str, bytes, type(None)})


class Signature:
    """`key` is equal for two values if one trace serves both, given their `tensors`."""

    def __init__(self, value: Any) -> None:
        self.tensors: list[Tensor] = []
        self.objects: list[Any] = []
        """The modules and functions in it, which the key knows by identity alone."""
        self._seen: dict[int, int] = {}
        self.key = self._key(value)

    def _key(self, value: Any) -> Hashable:
        kind = type(value)
        if kind is tuple or kind is list:
            return kind, *map(self._key, value)
        if kind in _PLAIN:
            return kind, value
        if kind is dict:
            return kind, *value, *map(self._key, value.values())
        if id(value) in self._seen:
            return self._seen[id(value)]
        if isinstance(value, Tensor):
            self._seen[id(value)] = len(self._seen)
            self.tensors.append(value)
            return of_tensor(value)
        if isinstance(value, BY_IDENTITY):
            self.objects.append(value)
            return value
        if isinstance(value, float | complex | np.generic | slice):
            return kind, repr(value)  # 0.0 equals -0.0, and a NaN doesn't equal itself
        self._seen[id(value)] = len(self._seen)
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


def of_tensor(tensor: Tensor) -> Hashable:
    """What compiled code takes for granted about an input."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad


def _is_constant(value: Any) -> bool:
    """Such as a dtype or a sentinel, as opposed to a generator or an iterator, which keep their state out of sight."""
    return not any(hasattr(value, name) for name in ("__next__", "get_state", "bit_generator", "getstate"))
