"""The batches of a run: passes over a loader, until the epochs or the steps are used up."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any

from .._base.errors import describe, warn
from .._base.numbers import check_count

_AGAIN = "Give fit a list, a DataLoader, or a function from the epoch's number to a new iterator."


class Batches:
    def __init__(self, loader: Any, epochs: int | None, steps: int | None) -> None:
        check_count(epochs, "epochs", 0, optional=True)
        check_count(steps, "steps", 0, optional=True)
        self.is_iterable = isinstance(loader, Iterable) or hasattr(loader, "__getitem__")
        if isinstance(loader, Mapping | str) or not (self.is_iterable or callable(loader)):
            raise TypeError(
                f"loader must be an iterable of batches, not {describe(loader)}. To train on one batch, pass [batch]."
            )
        if isinstance(loader, Iterator) and epochs is not None and epochs > 1:
            raise ValueError(f"The loader is an iterator, which can be read once, but epochs={epochs}. {_AGAIN}")
        self.loader, self.steps = loader, steps
        self.epochs = 1 if epochs is None and steps is None else epochs

    @property
    def total(self) -> int | None:
        """The expected number of steps, or None if unknown."""
        try:
            in_epochs = None if self.epochs is None else self.epochs * len(self.loader)
        except (TypeError, NotImplementedError):
            in_epochs = None
        return min((count for count in (self.steps, in_epochs) if count is not None), default=None)

    def __iter__(self) -> Generator[tuple[int, Any], None, None]:
        """Yield `(epoch, batch)`. No batch is taken from the loader without being yielded."""
        taken = 0
        for epoch in itertools.count() if self.epochs is None else range(self.epochs):
            if taken == self.steps:
                return
            before, left = taken, None if self.steps is None else self.steps - taken
            for batch in itertools.islice(self.loader if self.is_iterable else self.loader(epoch), left):
                taken += 1
                yield epoch, batch
                del batch
            if not taken:
                raise ValueError(
                    "The loader gave no batch. It is empty, an iterator that was read before, or a DataLoader with "
                    "drop_last=True and fewer examples than its batch_size."
                )
            if taken == before:
                warn(f"The loader ran out after {taken} steps, and can't start again, so fit ends early. {_AGAIN}")
                return
