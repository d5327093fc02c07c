"""Checks of the arguments that must be numbers, flags or sequences of them."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, TypeGuard

import numpy as np


def is_number(value: Any) -> TypeGuard[float]:
    """Whether `value` is a real number, Python's or NumPy's. A bool is not."""
    return isinstance(value, Real) and not isinstance(value, bool)


def is_integer(value: Any) -> TypeGuard[int]:
    """Whether `value` is an integer, Python's or NumPy's. A bool is not."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def check_count(value: Any, name: str, least: int, *, optional: bool = False) -> None:
    """Raise a ValueError unless `value` is an integer of at least `least`, or None where that is `optional`."""
    if not (optional and value is None) and not (is_integer(value) and value >= least):
        raise ValueError(f"{name} must be a whole number, at least {least},{' or None,' * optional} not {value!r}.")


def is_flag(value: Any) -> bool:
    """Whether `value` is a bool, Python's or NumPy's."""
    return isinstance(value, bool | np.bool_)


def is_sequence(value: Any, length: int) -> bool:
    """Whether `value` has `length` items in order, as a tuple, a NumPy vector or a config library's list has."""
    is_ordered = value.ndim == 1 if isinstance(value, np.ndarray) else isinstance(value, Sequence)
    return is_ordered and not isinstance(value, str | bytes) and len(value) == length
