"""Saves the structure of some modules, so that a change that fails halfway can be undone."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable

from torch import nn

from .._base import internals


def save_modules(modules: Iterable[nn.Module]) -> Callable[[], None]:
    """Return a function that restores each module's class, attributes and hooks, and its parameters' memory and flags.

    No tensor is copied, so a write to the memory that a parameter has now is not undone.
    """
    attributes = [(module, type(module), dict(vars(module))) for module in modules]
    containers = [
        (value, copy.copy(value))
        for _, _, values in attributes
        for value in values.values()
        if type(value) in (dict, OrderedDict, set, list)
    ]
    parameters = [
        (param, param.data, param.requires_grad, dict(vars(param)))
        for module, _, _ in attributes
        for param in internals.parameter_table(module).values()
        if param is not None
    ]

    def restore() -> None:
        for module, cls, values in attributes:
            module.__class__ = cls
            vars(module).clear()
            vars(module).update(values)
        for container, items in containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(items)
        for param, data, requires_grad, values in parameters:
            param.requires_grad_(False).data = data
            param.requires_grad_(requires_grad).__dict__ = values

    return restore
