"""Hyperparameters: how a spec declares them, and how each becomes a checked tensor for one update."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._messages import describe
from .._tensors import alias, constant, is_readable, send, widest

Hyper: TypeAlias = float | Tensor | Callable[[Tensor], float | Tensor]
"""A number, a 0-d tensor, or a schedule from the count of applied updates to either."""


@dataclass(frozen=True)
class Range:
    """The values from `low` up to, but without, `high`."""

    low: float = 0.0
    high: float = math.inf
    with_high: bool = False

    def holds(self, value: Any) -> Any:
        return (value >= self.low) & ((value <= self.high) if self.with_high else (value < self.high))

    def __str__(self) -> str:
        if (self.low, self.high) == (0, math.inf):
            return "non-negative" if self.with_high else "finite and non-negative"
        return f"in [{self.low:g}, {self.high:g}{']' if self.with_high else ')'}"


def hyperparameter(
    default: Any = dataclasses.MISSING, *, low: float = 0.0, high: float = math.inf, with_high: bool = False
) -> Any:
    """Declare a field of a spec as a hyperparameter. A tuple as the default makes it a tuple of them."""
    return dataclasses.field(default=default, metadata={"range": Range(low, high, with_high)})


def declared(spec: Any) -> dict[str, dataclasses.Field[Any]]:
    """The fields of a spec that are hyperparameters."""
    return _declared(spec.__class__)


@functools.cache
def _declared(cls: type) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(cls) if "range" in field.metadata}


def check_hyper(spec: Any, name: str, value: Any) -> None:
    """Refuse what can't be this hyperparameter, as far as that shows without running or waiting for anything."""
    field = declared(spec)[name]
    items = [value]
    if isinstance(field.default, tuple):
        if not isinstance(value, tuple | list) or len(value) != len(field.default):
            raise ValueError(f"{_label(spec, name)} must be a tuple like {field.default}, not {value!r}.")
        items = list(value)
    for item in items:
        if not callable(item):
            _check_value(item, field.metadata["range"], _label(spec, name))


def evaluate(
    spec: Any, overrides: Mapping[str, Any], count: Tensor, doubts: list[Tensor]
) -> dict[str, Tensor | tuple[Tensor, ...]]:
    """The spec's hyperparameters at `count`, as wide 0-d tensors on its device.

    A value that can't be read without waiting adds to `doubts` a flag that is true if it is in range.
    """
    device = count.device

    def one(name: str, value: Any, bounds: Range) -> Tensor:
        if not isinstance(value, float | int):
            label = _label(spec, name)
            if callable(value):
                value, label = value(count.clone()), f"The schedule for {label}"
            _check_value(value, bounds, label)
        if not isinstance(value, Tensor):
            return constant(float(value), widest(device), device)
        tensor = send(alias(value).reshape(()).to(widest(device)), device)
        if not is_readable(value):
            doubts.append(bounds.holds(tensor))
        return tensor

    values: dict[str, Tensor | tuple[Tensor, ...]] = {}
    for name, field in declared(spec).items():
        value, bounds = overrides.get(name, getattr(spec, name)), field.metadata["range"]
        several = isinstance(field.default, tuple)
        values[name] = tuple(one(name, item, bounds) for item in value) if several else one(name, value, bounds)
    return values


def is_off(value: Hyper) -> bool:
    """Whether a hyperparameter is the number 0, which may spare a slot."""
    return isinstance(value, Real) and float(value) == 0


def _label(spec: Any, name: str) -> str:
    return f"{type(spec).__name__}'s {name}" + (" (the learning rate)" if name == "lr" else "")


def _check_value(value: Any, bounds: Range, label: str) -> None:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex() and value.dtype != torch.bool:
        if not is_readable(value):
            return
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{label} must be a number, a 0-d tensor or a schedule giving one, not {describe(value)}.")
    if not bounds.holds(value):
        raise ValueError(f"{label} must be {bounds}, not {value}.")
