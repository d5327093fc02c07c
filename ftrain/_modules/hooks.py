"""The hooks that a pass has added to its modules. `first` is `RemovableHandle.next_id` from before the pass."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

_HOOK_TABLES = [name for name, table in vars(nn.Module()).items() if "hooks" in name and isinstance(table, dict)]


def new_hooks(modules: Sequence[nn.Module], first: int) -> Iterator[tuple[dict[Any, Any], int]]:
    """Each as its table and its key."""
    for module in modules if RemovableHandle.next_id != first else ():
        for table in filter(None, map(vars(module).get, _HOOK_TABLES)):
            yield from [(table, key) for key in table if isinstance(key, int) and key >= first]


def drop_new_hooks(modules: Sequence[nn.Module], first: int) -> None:
    """A model that adds its hooks once and sets a flag would otherwise add them again at every step."""
    for table, key in new_hooks(modules, first) if RemovableHandle.next_id != first else ():
        del table[key]
