"""Saves a sharded state: the ranks gather one tensor at a time, and the first of them writes it."""

from collections import deque
from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor

from .._distributed.team import Team
from .._state.contents import Contents
from .container import Source, in_file_order


def write_on_first(
    team: Team, contents: Contents, write: Callable[[Mapping[str, Source]], None], sources: Mapping[str, Source]
) -> None:
    """A writer that fails still joins every gather, so that the others get as far as hearing of it."""
    team.agree({"the number of the step": int(contents.calls)})
    pending = deque(in_file_order(sources))

    def produce(key: str) -> Tensor:
        pending.remove(key)
        return sources[key].produce()

    try:
        if team.is_first:
            write({key: source._replace(produce=partial(produce, key)) for key, source in sources.items()})
    finally:
        while pending:
            produce(pending[0])
