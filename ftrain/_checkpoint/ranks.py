"""Saves a sharded state: the ranks gather one tensor at a time, and the first rank writes it."""

from collections import deque
from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor

from .._distributed.process_groups import ProcessGroups
from .._state.packed import PackedState
from .container import Source, in_file_order


def write_on_first(
    process_groups: ProcessGroups,
    packed: PackedState,
    write: Callable[[Mapping[str, Source]], None],
    sources: Mapping[str, Source],
) -> None:
    """Call `write` on the first rank, while every rank joins the gather of each tensor.

    If writing fails, the first rank still joins the remaining gathers, so the others learn of the error and don't hang.
    """
    process_groups.check_in_sync({"the number of the step": int(packed.calls)})
    pending = deque(in_file_order(sources))

    def produce(key: str) -> Tensor:
        pending.remove(key)
        return sources[key].produce()

    try:
        if process_groups.is_first:
            write({key: source._replace(produce=partial(produce, key)) for key, source in sources.items()})
    finally:
        while pending:
            produce(pending[0])
