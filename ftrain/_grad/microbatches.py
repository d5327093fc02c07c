"""`Microbatches`: gradient accumulation over the microbatches of a batch."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from .._base.errors import describe
from .._base.numbers import check_count
from .._base.paths import register_node
from .batched_fields import ambiguous, map_batched
from .parts import Parts


class Microbatches:
    """Accumulates gradients over several microbatches. Pass it to a step instead of a batch.

    The step evaluates the loss on each microbatch in turn, and updates once with the weighted mean of the gradients.
    The microbatches have equal weights, unless they come from `split` or the step has a `batch_weight`.
    `batches` is any iterable. From a generator or a data loader, the step draws one microbatch at a time where it can.

    Examples:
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
        self._rows: tuple[int, ...] | None = None
        self._parts = Parts(batches, _check_part, self, sys._getframe(1))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._parts, self._rows = Parts(state["_batches"], _check_part, self), state["_rows"]

    def __getstate__(self) -> dict[str, Any]:
        return {"_batches": self._batches, "_rows": self._rows}

    @property
    def _batches(self) -> tuple[Any, ...]:
        return self._parts.all()

    @classmethod
    def split(cls, batch: Any, n: int) -> "Microbatches":
        """Split a batch into `n` microbatches of nearly equal size, each weighted by its number of rows.

        A batch with fewer than `n` rows gives one microbatch for each row. `split` recurses into mappings, tuples,
        lists and dataclasses. Tensors, arrays, and lists of strings or numbers are split along their first dimension,
        which must be the same for all. Scalars, strings and None go to every microbatch.
        """
        check_count(n, "n", 1)
        lengths: dict[str, int] = {}
        map_batched(lambda path, field: lengths.setdefault(path, len(field)) and field, batch, "batch")
        if len(set(lengths.values())) != 1 or 0 in lengths.values():
            path_by_length = {length: path for path, length in reversed(lengths.items())}
            cause = (
                ", ".join(f"{path!r} has {length}" for length, path in reversed(path_by_length.items()))
                or "it has none"
            )
            raise ambiguous(f"The batch's rows are ambiguous: {cause}.")
        rows = next(iter(lengths.values()))
        n = min(int(n), rows)
        starts = [k * (rows // n) + min(k, rows % n) for k in range(n + 1)]
        slices = list(map(slice, starts, starts[1:]))
        microbatches = cls([map_batched(lambda _, field: field[span], batch, "batch") for span in slices])  # noqa: B023
        microbatches._rows = tuple(span.stop - span.start for span in slices)
        return microbatches

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)

    def __repr__(self) -> str:
        if self._parts.is_pending:
            return "Microbatches(parts to be drawn)"
        return f"Microbatches({len(self)} parts{f', of {list(self._rows)} rows' if self._rows else ''})"


def _check_part(part: Any) -> None:
    if isinstance(part, Microbatches):
        raise TypeError("Microbatches don't nest. Put all the parts in one list, and weigh them with batch_weight.")


def _unflatten(children: dict[str, Any], rows: tuple[int, ...] | None) -> Microbatches:
    microbatches = object.__new__(Microbatches)
    microbatches._parts, microbatches._rows = Parts(tuple(children["batches"]), lambda part: None, microbatches), rows
    return microbatches


register_node(Microbatches, lambda microbatches: ({"batches": microbatches._batches}, microbatches._rows), _unflatten)
