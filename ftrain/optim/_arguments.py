"""Checks on the arguments of built-in rules that `hyperparameter` doesn't cover."""

from numbers import Integral, Real
from typing import Any

from torch import Tensor

from .._base.errors import describe
from .._optim_core.hyper import Range, is_off

NON_NEGATIVE = Range()


def fixed_number(spec: Any, name: str, value: Any, bounds: Range = NON_NEGATIVE) -> float:
    """A number that is built into the rule, and so can't be a tensor or a schedule."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{type(spec).__name__}'s {name} must be a plain number, not {describe(value)}.")
    if not bounds.holds(value):
        raise ValueError(f"{type(spec).__name__}'s {name} must be {bounds}, not {value}.")
    return float(value)


def check_whole(spec: Any, name: str, least: int) -> None:
    """Refuse a field that should be a count or a size."""
    value = getattr(spec, name)
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{type(spec).__name__}'s {name} must be a whole number, at least {least}, not {value!r}.")


def check_length(spec: Any, name: str, length: int) -> None:
    value = getattr(spec, name)
    if not isinstance(value, tuple | list) or len(value) != length:
        raise ValueError(f"{type(spec).__name__}'s {name} must be a tuple of {length}, not {value!r}.")


def check_momentum_override(spec: Any, name: str, value: Any) -> None:
    """For a rule that spares the buffer when its momentum is 0."""
    if name == "momentum" and is_off(spec.momentum) and not is_off(value):
        raise ValueError(
            f"This {type(spec).__name__} keeps no momentum, so hyper= can't turn it on. Build it with a momentum "
            "above 0."
        )


def check_real(spec: Any, path: str, param: Tensor) -> None:
    if param.is_complex():
        raise ValueError(
            f"{type(spec).__name__} can't take the complex leaf {path!r}. Use optim.partition to give it to another "
            "optimizer, such as optim.adam."
        )


def maximizes(rule: Any) -> bool:
    """Whether a rule, or the class that `from_torch` runs, goes up the gradient."""
    return bool(getattr(rule, "kwargs", vars(rule)).get("maximize"))
