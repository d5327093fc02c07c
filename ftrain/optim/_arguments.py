"""Checks on the arguments of built-in rules that `hyperparameter` doesn't cover."""

from typing import Any

from torch import Tensor

from .._base.errors import describe
from .._base.numbers import check_count, is_number, is_sequence
from .._optim_core.hyper import Range, is_off

NON_NEGATIVE = Range()


def fixed_number(spec: Any, name: str, value: Any, bounds: Range = NON_NEGATIVE) -> float:
    """Check and return an argument that must be a plain number within `bounds`, not a tensor or a schedule."""
    if not is_number(value):
        raise TypeError(f"{type(spec).__name__}'s {name} must be a plain number, not {describe(value)}.")
    if not bounds.holds(value):
        raise ValueError(f"{type(spec).__name__}'s {name} must be {bounds}, not {value}.")
    return float(value)


def check_whole(spec: Any, name: str, least: int) -> None:
    """Raise a ValueError unless the field `name` of `spec` is an integer of at least `least`."""
    check_count(getattr(spec, name), f"{type(spec).__name__}'s {name}", least)


def check_length(spec: Any, name: str, length: int) -> None:
    value = getattr(spec, name)
    if not is_sequence(value, length):
        raise ValueError(f"{type(spec).__name__}'s {name} must be a tuple of {length}, not {value!r}.")
    object.__setattr__(spec, name, tuple(value))


def check_momentum_override(spec: Any, name: str, value: Any) -> None:
    """Reject a nonzero momentum in `hyper=` for a rule built with `momentum=0`, which has no momentum buffer."""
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
    """Whether a rule, or the optimizer that `from_torch` wraps, has `maximize=True`."""
    return bool(getattr(rule, "kwargs", vars(rule)).get("maximize"))
