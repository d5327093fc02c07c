"""Converts a step's `Info` to the flat dict of floats that loggers take."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .._base.errors import describe
from .._base.modes import step_modes
from .._base.tensors import widest
from .._step.info import Info

Scalar: TypeAlias = Tensor | float


def to_floats(info: Info | Mapping[Any, Info], prefix: str = "") -> dict[str, float]:
    """Flatten an `Info`, or a dict of them, to Python floats by name. It synchronizes with the device once.

    Names are joined by `/`: the loss's key, the field, then a partition's name or the path in `aux`. A flag is 0.0 or
    1.0. A `loss` of None is left out, as is anything in `aux` but real numbers and real 0-d tensors.

    Args:
        info: What a step returned beside the state.
        prefix: Prepended verbatim to every name, such as `"train/"`.

    Examples:
        >>> step = make_train_step(lambda p, x: ((p * x).sum(), {"rows": len(x)}), optim.sgd(0.5))
        >>> state, info = step(step.init(torch.ones(2)), torch.tensor([3.0, 4.0]))
        >>> floats = ftrain.to_floats(info)
        >>> floats["loss"], floats["grad_norm"], floats["lr"], floats["aux/rows"]
        (7.0, 5.0, 0.5, 2.0)
    """
    found = scalars_of(info)
    return {prefix + name: value for name, value in zip(found, fetch(list(found.values())))}


def scalars_of(info: Info | Mapping[Any, Info]) -> dict[str, Scalar]:
    """The scalars by name, still on their devices."""
    found: dict[str, Scalar] = {}
    for key, loss_info in info.items() if isinstance(info, Mapping) else [((), info)]:
        if not isinstance(loss_info, Info):
            remedy = " A step returns a pair: state, info = step(...)." if isinstance(loss_info, tuple) else ""
            raise TypeError(f"Expected an Info or a dict of them, as a step gives, not {describe(loss_info)}.{remedy}")
        if loss_info.applied.ndim:
            raise ValueError("This Info is a stack of several. Take one: ftrain.tree.map(lambda x: x[k], info).")
        loss = loss_name(key)
        for name, value in _walk((loss,) if loss else (), loss_info):
            if name in found:
                raise ValueError(f"Two scalars would both be named {name!r}. Rename a key of the aux.")
            found[name] = value
    return found


def loss_name(key: Any) -> str:
    """A loss's key as the prefix of its scalars' names."""
    return "+".join(key) if isinstance(key, tuple) else str(key)


@step_modes()
def fetch(values: Sequence[Scalar]) -> list[float]:
    """The values as floats, in one transfer from each device."""
    by_device: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
    for k, value in enumerate(values):
        if isinstance(value, Tensor):
            by_device[value.device][k] = value.to(widest(value.device))
    fetched: dict[int, float] = {}
    for tensors in by_device.values():
        fetched.update(zip(tensors, torch.stack(list(tensors.values())).tolist()))
    return [fetched[k] if k in fetched else float(value) for k, value in enumerate(values)]


def _walk(path: tuple[str, ...], node: Any) -> Iterator[tuple[str, Scalar]]:
    if isinstance(node, Tensor):
        if node.ndim == 0 and not node.is_complex():
            yield "/".join(path), node
    elif isinstance(node, Real | np.bool_):
        yield "/".join(path), float(node)
    for key, child in _children(node):
        yield from _walk((*path, str(key)), child)


def _children(node: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, Mapping):
        return node.items()
    if isinstance(node, list | tuple):
        return zip(getattr(node, "_fields", range(len(node))), node)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [(field.name, getattr(node, field.name, None)) for field in dataclasses.fields(node)]
    return ()
