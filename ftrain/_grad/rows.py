"""Splits a step's arguments into examples, for per-example gradients. Each row of the first argument is an example."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from .._base.containers import map_tensors
from .._base.numbers import is_integer
from .batched_fields import batched_fields, slice_batch
from .microbatches import Microbatches


class ExampleBatch:
    """The examples of a batch, across all its microbatches. `shared` holds the other arguments, which aren't split."""

    def __init__(self, args: Sequence[Any]) -> None:
        if not args or any(isinstance(arg, Microbatches) for arg in args[1:]):
            raise TypeError(
                "Per-example gradients need the whole batch as the first argument after the state, such as (x, y), "
                "or Microbatches of such batches."
            )
        batch, *self.shared = args
        self.microbatches = [
            (microbatch, _batch_size(microbatch))
            for microbatch in (batch if isinstance(batch, Microbatches) else [batch])
        ]
        self.count = sum(count for _, count in self.microbatches)
        lengths = {self.count, *(count for _, count in self.microbatches)} - {0, 1}
        map_tensors(partial(_check_not_batched, lengths), self.shared)

    def chunks(self, size: int | None) -> Iterator[tuple[Any, range]]:
        """Yield chunks of at most `size` examples, each with its examples' indices in the whole batch."""
        offset = 0
        for microbatch, count in self.microbatches:
            for start in range(0, count, size or count or 1):
                stop = min(start + (size or count), count)
                yield slice_batch(microbatch, start, stop), range(offset + start, offset + stop)
            offset += count


def check_chunk_size(size: Any) -> None:
    if size is not None and not (is_integer(size) and size >= 1):
        raise ValueError(f"chunk_size must be None or a whole number, at least 1, not {size!r}.")


def _batch_size(batch: Any) -> int:
    paths = {len(field): path for path, field in batched_fields(batch)}
    if len(paths) != 1:
        cause = ", ".join(f"{path!r} has {count}" for count, path in paths.items()) or "it has none"
        raise ValueError(
            f"The batch's rows are ambiguous: {cause}. For per-example gradients, every tensor and list in the first "
            "argument needs a row for each example. Pass what all examples share as a further argument."
        )
    return next(iter(paths))


def _check_not_batched(lengths: set[int], tensor: Tensor) -> Tensor:
    """Raise if a shared tensor looks batched: such labels would silently broadcast against one example's output."""
    if tensor.ndim and len(tensor) in lengths:
        raise ValueError(
            f"An argument after the batch holds a tensor of shape {tuple(tensor.shape)}, which looks like a row for "
            "each example, but each example would get it whole. Make it part of the batch, as in (x, y). If all "
            "examples do share it, let loss_fn close over it."
        )
    return tensor
