"""Validators for a schedule's arguments, which also convert them to plain Python values."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from typing import Any

from torch import Tensor

from .._base.errors import describe, unknown
from .._base.numbers import is_flag, is_number

Check = Callable[[Any, str], Any]
"""A validator: takes an argument and its label for error messages, and returns the value to store."""

_MOST_STEPS = 2**53  # float64 represents every integer up to here


def settle(owner: object, **checks: Check) -> None:
    """Replace the named fields of a frozen dataclass by their checked values."""
    for name, check in checks.items():
        object.__setattr__(owner, name, check(getattr(owner, name), f"{type(owner).__name__}'s {name}"))


def number(value: Any, label: str) -> float:
    if not is_number(value):
        remedy = " Pass its .item()." if isinstance(value, Tensor) and value.numel() == 1 else ""
        raise TypeError(f"{label} must be a number, not {describe(value)}.{remedy}")
    return float(value)


def non_negative(value: Any, label: str) -> float:
    if not 0 <= number(value, label) < math.inf:
        raise ValueError(f"{label} must be finite and non-negative, not {value}.")
    return float(value)


def positive(value: Any, label: str) -> float:
    if not 0 < number(value, label) < math.inf:
        raise ValueError(f"{label} must be finite and positive, not {value}.")
    return float(value)


def flag(value: Any, label: str) -> bool:
    if not is_flag(value):
        raise TypeError(f"{label} must be True or False, not {describe(value)}.")
    return bool(value)


def whole(least: int) -> Check:
    """A validator for an integer of at least `least`. An integral float such as `1e4` is accepted."""

    def check(value: Any, label: str) -> int:
        if not least <= number(value, label) <= _MOST_STEPS:
            raise ValueError(f"{label} must be a whole number from {least} to 2**53, not {value}.")
        if value != int(value):
            raise ValueError(f"{label} must be a whole number, not {value}. Round it, if you computed it.")
        return int(value)

    return check


def one_of(names: Collection[str]) -> Check:
    def check(value: Any, label: str) -> str:
        if not isinstance(value, str) or value not in names:
            raise unknown(f"value for {label}:", value, names)
        return value

    return check


def optional(check: Check) -> Check:
    return lambda value, label: None if value is None else check(value, label)


def each(check: Check) -> Check:
    """A validator for an ordered collection, which checks each item and returns a tuple."""

    def check_all(values: Any, label: str) -> tuple[Any, ...]:
        if not isinstance(values, Iterable) or isinstance(values, str | Mapping | Set | Tensor):
            raise TypeError(f"{label} must be a list or a tuple, not {describe(values)}.")
        return tuple(check(value, f"{label}[{i}]") for i, value in enumerate(values))

    return check_all
