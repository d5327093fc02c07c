"""Tells by its name whether a torch function writes to its first argument."""

from collections.abc import Mapping
from typing import Any

_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_ASSIGNMENTS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}
RESHAPES = {"squeeze_", "unsqueeze_", "t_", "transpose_"}
_KEEP_VALUES = {"requires_grad_", "detach_", "share_memory_", *RESHAPES}


def edits_first_argument(name: str, kwargs: Mapping[str, Any]) -> bool:
    name = name.partition(".")[0]  # an overload, such as "mul_.Tensor"
    is_method = name[-1:] == "_" and name[-2:] != "__" and name not in _KEEP_VALUES
    return is_method or name in _ASSIGNMENTS or bool(kwargs.get("inplace"))
