"""Saves a sharded state: the ranks gather one tensor at a time, and the first rank writes it."""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from .._distributed.process_groups import ProcessGroups
from .._state.packed import PackedState
from .container import Source, in_file_order

T = TypeVar("T")


def on_first_rank(
    process_groups: ProcessGroups | None,
    packed: PackedState,
    consume: Callable[[Mapping[str, Source]], T],
    sources: Mapping[str, Source],
) -> T | None:
    """Call `consume` on the first rank, while every rank joins the gather of each tensor, in the file's order.

    If that fails, the first rank still joins the remaining gathers, so the others learn of the error and don't hang.
    """
    if process_groups is None:
        return consume(sources)
    process_groups.check_in_sync({"the number of the step": int(packed.calls)})
    pending = deque(in_file_order(sources))

    def produce(key: str) -> Tensor:
        pending.remove(key)
        return sources[key].produce()

    try:
        watched = {key: source._replace(produce=partial(produce, key)) for key, source in sources.items()}
        return consume(watched) if process_groups.is_first else None
    finally:
        while pending:
            produce(pending[0])


def broadcasting_errors(process_groups: ProcessGroups | None, write: Callable[[], object]) -> Callable[[], object]:
    """Wrap `write` for each rank's saving thread. The first rank calls it, and the others raise if it failed."""
    if process_groups is None:
        return write
    ranks = process_groups.all_gather_object(process_groups.is_first)
    first = next(rank for rank, is_first in ranks.items() if is_first)
    group = _side_group(tuple(ranks), dist.group.WORLD)

    def tell(failure: str | None) -> None:
        with suppress(RuntimeError, ValueError):  # the others have exited, which does the file no harm
            dist.broadcast_object_list([failure], first, group)

    def on_the_first() -> None:
        try:
            write()
        except BaseException as error:
            tell(f"{type(error).__name__}: {error}")
            raise
        tell(None)

    def on_another() -> None:
        heard: list[Any] = [None]
        dist.broadcast_object_list(heard, first, group)
        if heard[0]:
            raise RuntimeError(f"Rank {first} could not write the checkpoint. It raised {heard[0]}")

    return on_the_first if process_groups.is_first else on_another


@cache
def _side_group(ranks: tuple[int, ...], world: Any) -> Any:
    """A process group that only the saving threads use, so that their messages can't cross a step's.

    `world` is only part of the cache key: a group doesn't outlive `destroy_process_group`.
    """
    return dist.new_group(list(ranks), backend="gloo", use_local_synchronization=True)
