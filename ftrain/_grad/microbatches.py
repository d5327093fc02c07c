"""`Microbatches`: a batch in parts, whose gradients are accumulated."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._base.errors import describe
from .._base.paths import join, register_node

_SHARED = (str, bytes, int, float, complex, np.generic, type(None), torch.device, torch.dtype)


class Microbatches:
    """In place of a batch: the step takes the loss on each part in turn, and updates once on their weighted mean.

    The parts weigh the same, unless they come from `split` or the step has a `batch_weight`.

    >>> step = make_train_step(lambda w, x: (w * x).mean(), optim.sgd(1.0))
    >>> state, info = step(step.init(torch.zeros(())), ftrain.Microbatches.split(torch.arange(5.0), 2))
    >>> state.params
    tensor(-2.)
    """

    def __init__(self, batches: Iterable[Any]) -> None:
        if isinstance(batches, Tensor | np.ndarray | Mapping | str) or not isinstance(batches, Iterable):
            raise TypeError(
                f"Microbatches takes a list of batches, not {describe(batches)}. To cut up one batch, use "
                "Microbatches.split(batch, n)."
            )
        self._batches = tuple(batches)
        self._rows: tuple[int, ...] | None = None
        if not self._batches:
            raise ValueError("Microbatches needs at least one batch.")
        if any(isinstance(batch, Microbatches) for batch in self._batches):
            raise TypeError("Microbatches don't nest. Put all the parts in one list, and weigh them with batch_weight.")

    @classmethod
    def split(cls, batch: Any, n: int) -> "Microbatches":
        """Cut a batch along its rows into `n` parts of nearly one size (fewer, if it has fewer rows), weighted by rows.

        It enters mappings, tuples, lists and dataclasses. Tensors, arrays, and lists of strings or numbers are cut
        along their first dimension, which must be the same for all. Scalars, strings and None go to every part.
        """
        if isinstance(n, bool) or not isinstance(n, int | np.integer) or n < 1:
            raise ValueError(f"n must be a whole number, at least 1, not {n!r}.")
        lengths: dict[str, int] = {}
        _map_columns(lambda path, column: lengths.setdefault(path, len(column)) and column, batch, "batch")
        if len(set(lengths.values())) != 1 or 0 in lengths.values():
            first = {length: path for path, length in reversed(lengths.items())}
            cause = ", ".join(f"{path!r} has {length}" for length, path in reversed(first.items())) or "it has none"
            raise _ambiguous(f"The batch's rows are ambiguous: {cause}.")
        rows = next(iter(lengths.values()))
        n = min(int(n), rows)
        starts = [k * (rows // n) + min(k, rows % n) for k in range(n + 1)]
        cuts = list(map(slice, starts, starts[1:]))
        parts = cls([_map_columns(lambda _, column: column[cut], batch, "batch") for cut in cuts])  # noqa: B023
        parts._rows = tuple(cut.stop - cut.start for cut in cuts)
        return parts

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)

    def __repr__(self) -> str:
        return f"Microbatches({len(self)} parts{f', of {list(self._rows)} rows' if self._rows else ''})"


def _map_columns(function: Callable[[str, Any], Any], node: Any, path: str) -> Any:
    """`node` in the same containers, with `function(path, column)` for everything that has rows."""

    def inside(items: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
        return {key: _map_columns(function, value, join(path, str(key))) for key, value in items}

    if isinstance(node, _SHARED):
        return node
    if isinstance(node, Tensor | np.ndarray):
        return function(path, node) if node.ndim else node
    if isinstance(node, Mapping):
        if not isinstance(node, MutableMapping):
            return inside(node.items())
        twin = copy.copy(node) if isinstance(node, dict) or hasattr(node, "__copy__") else {}
        for key, value in inside(node.items()).items():
            twin[key] = value
            if key in getattr(twin, "__dict__", ()) and vars(twin)[key] is node[key]:  # its items are attributes too
                vars(twin)[key] = value
        return twin
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        record = copy.copy(node)
        for name, value in inside(_fields(node).items()).items():
            object.__setattr__(record, name, value)
        return record
    if isinstance(node, PackedSequence):
        raise _ambiguous(f"{path!r} is a PackedSequence, whose first dimension is not its sequences.")
    if isinstance(node, list | tuple) and hasattr(node, "_fields"):
        return type(node)(*inside(zip(node._fields, node)).values())
    if isinstance(node, list | tuple):
        if not node or not all(_is_row(item) for item in node):
            return type(node)(inside(enumerate(node)).values())
        if isinstance(node, list) or all(isinstance(item, str) for item in node):
            return function(path, node)
        raise _ambiguous(f"{path!r} is a tuple of plain values, which may be one for each row or one for all.")
    raise _ambiguous(f"{path!r} is {describe(node)}, whose rows are unknown.")


def _fields(record: Any) -> dict[str, Any]:
    """With the attributes that `__post_init__` added."""
    names = [field.name for field in dataclasses.fields(record) if hasattr(record, field.name)]
    return {name: getattr(record, name) for name in names} | getattr(record, "__dict__", {})


def _is_row(item: Any) -> bool:
    """Whether the item of a list is one example's plain data, rather than a field of the batch."""
    if isinstance(item, Tensor | np.ndarray):
        return item.ndim == 0
    if isinstance(item, Mapping):
        return all(map(_is_row, item.values()))
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return _is_row(_fields(item))
    return isinstance(item, _SHARED) or (isinstance(item, list | tuple) and all(map(_is_row, item)))


def _ambiguous(cause: str) -> ValueError:
    return ValueError(
        f"{cause} split needs every tensor and list to have the batch's rows first. Pass what all rows share as "
        "another argument of the step, or cut the batch yourself: Microbatches([part, ...])."
    )


def _unflatten(children: dict[str, Any], rows: tuple[int, ...] | None) -> Microbatches:
    parts = object.__new__(Microbatches)
    parts._batches, parts._rows = tuple(children["batches"]), rows
    return parts


register_node(Microbatches, lambda parts: ({"batches": parts._batches}, parts._rows), _unflatten)
