"""Finds and slices the fields of a batch that have a batch dimension, for `Microbatches.split` and `per_example`."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._base.errors import describe
from .._base.paths import join

_SHARED = (str, bytes, int, float, complex, np.generic, type(None), torch.device, torch.dtype)


def map_batched(function: Callable[[str, Any], Any], node: Any, path: str) -> Any:
    """Rebuild `node` in the same containers, with `function(path, field)` for each field with a batch dimension."""

    def map_items(items: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
        return {key: map_batched(function, value, join(path, str(key))) for key, value in items}

    if isinstance(node, _SHARED):
        return node
    if isinstance(node, Tensor | np.ndarray):
        return function(path, node) if node.ndim else node
    if isinstance(node, Mapping):
        if not isinstance(node, MutableMapping):
            return map_items(node.items())
        mapping = copy.copy(node) if isinstance(node, dict) or hasattr(node, "__copy__") else {}
        for key, value in map_items(node.items()).items():
            mapping[key] = value
            if key in getattr(mapping, "__dict__", ()) and vars(mapping)[key] is node[key]:
                vars(mapping)[key] = value  # its items are attributes too
        return mapping
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        record = copy.copy(node)
        for name, value in map_items(_fields(node).items()).items():
            object.__setattr__(record, name, value)
        return record
    if isinstance(node, PackedSequence):
        raise ambiguous(f"{path!r} is a PackedSequence, whose first dimension is not its sequences.")
    if isinstance(node, list | tuple) and hasattr(node, "_fields"):
        return type(node)(*map_items(zip(node._fields, node)).values())
    if isinstance(node, list | tuple):
        if not node or not all(_is_example(item) for item in node):
            return type(node)(map_items(enumerate(node)).values())
        if isinstance(node, list) or all(isinstance(item, str) for item in node):
            return function(path, node)
        raise ambiguous(f"{path!r} is a tuple of plain values, which may be one for each row or one for all.")
    raise ambiguous(f"{path!r} is {describe(node)}, whose rows are unknown.")


def batched_fields(batch: Any) -> list[tuple[str, Any]]:
    """The path and value of each field of `batch` that has a batch dimension."""
    fields: list[tuple[str, Any]] = []
    map_batched(lambda path, field: fields.append((path, field)), batch, "batch")
    return fields


def with_batched_fields(batch: Any, values: Iterable[Any]) -> Any:
    """Rebuild `batch` with `values` for its batched fields, in the order of `batched_fields`."""
    remaining = iter(values)
    return map_batched(lambda *_: next(remaining), batch, "batch")


def slice_batch(batch: Any, start: int, stop: int) -> Any:
    return map_batched(lambda _, field: field[start:stop], batch, "batch")


def _fields(record: Any) -> dict[str, Any]:
    """A dataclass's fields by name, with any attributes that `__post_init__` added."""
    names = [field.name for field in dataclasses.fields(record) if hasattr(record, field.name)]
    return {name: getattr(record, name) for name in names} | getattr(record, "__dict__", {})


def _is_example(item: Any) -> bool:
    """Whether the item of a list is one example's plain data, rather than a field of the batch."""
    if isinstance(item, Tensor | np.ndarray):
        return item.ndim == 0
    if isinstance(item, Mapping):
        return all(map(_is_example, item.values()))
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return _is_example(_fields(item))
    return isinstance(item, _SHARED) or (isinstance(item, list | tuple) and all(map(_is_example, item)))


def ambiguous(cause: str) -> ValueError:
    return ValueError(
        f"{cause} split needs every tensor and list to have the batch's rows first. Pass what all rows share as "
        "another argument of the step, or cut the batch yourself: Microbatches([part, ...])."
    )
