"""The examples in a step's arguments: the rows of the first one."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from numbers import Integral
from typing import Any

from torch import Tensor

from .._base.containers import map_tensors
from .microbatches import Microbatches, _map_columns


class Rows:
    """The batch, through all its microbatches, and in `shared` the other arguments, which each example gets whole."""

    def __init__(self, args: Sequence[Any]) -> None:
        if not args or any(isinstance(arg, Microbatches) for arg in args[1:]):
            raise TypeError(
                "Per-example gradients need the whole batch as the first argument after the state, such as (x, y), "
                "or Microbatches of such batches."
            )
        batch, *self.shared = args
        self.parts = [(part, _count(part)) for part in (batch if isinstance(batch, Microbatches) else [batch])]
        self.count = sum(count for _, count in self.parts)
        lengths = {self.count, *(count for _, count in self.parts)} - {0, 1}
        map_tensors(partial(_refuse_rows, lengths), self.shared)

    def pieces(self, size: int | None) -> Iterator[tuple[Any, range]]:
        """Batches of at most `size` rows, each with the numbers of its examples."""
        first = 0
        for part, count in self.parts:
            for start in range(0, count, size or count or 1):
                stop = min(start + (size or count), count)
                yield cut(part, start, stop), range(first + start, first + stop)
            first += count


def columns(batch: Any) -> list[tuple[str, Any]]:
    """Everything in a batch that has rows, with its path."""
    found: list[tuple[str, Any]] = []
    _map_columns(lambda path, column: found.append((path, column)), batch, "batch")
    return found


def with_columns(batch: Any, values: Iterable[Any]) -> Any:
    remaining = iter(values)
    return _map_columns(lambda *_: next(remaining), batch, "batch")


def cut(batch: Any, start: int, stop: int) -> Any:
    return _map_columns(lambda _, column: column[start:stop], batch, "batch")


def check_chunk_size(size: Any) -> None:
    if size is not None and (isinstance(size, bool) or not isinstance(size, Integral) or int(size) < 1):
        raise ValueError(f"chunk_size must be None or a whole number, at least 1, not {size!r}.")


def _count(batch: Any) -> int:
    paths = {len(column): path for path, column in columns(batch)}
    if len(paths) != 1:
        cause = ", ".join(f"{path!r} has {count}" for count, path in paths.items()) or "it has none"
        raise ValueError(
            f"The batch's rows are ambiguous: {cause}. For per-example gradients, every tensor and list in the first "
            "argument needs a row for each example. Pass what all examples share as a further argument."
        )
    return next(iter(paths))


def _refuse_rows(lengths: set[int], tensor: Tensor) -> Tensor:
    """Labels that one example got whole would broadcast against its output, in silence."""
    if tensor.ndim and len(tensor) in lengths:
        raise ValueError(
            f"An argument after the batch holds a tensor of shape {tuple(tensor.shape)}, which looks like a row for "
            "each example, but each example would get it whole. Make it part of the batch, as in (x, y). If all "
            "examples do share it, let loss_fn close over it."
        )
    return tensor
