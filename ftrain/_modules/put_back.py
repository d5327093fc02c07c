"""Warns of the plain attributes that a step puts back, where that makes a difference to training."""

import re
from typing import NamedTuple

from .._base.errors import listing, warn
from .._base.selectors import as_globs
from .attributes import ABSENT, Change
from .model import Model
from .mutable import ON_A_MESH, Mutable
from .mutable_value import why_not_mutable
from .replacements import Replacements
from .watched_name import WatchedName, watch


class Use(NamedTuple):
    """How one pass used an attribute."""

    is_read_first: bool
    assignments: int


class PutBack:
    """The attributes of one model that a pass has changed, and that the step then put back.

    That is harmless if each pass assigns the attribute before it reads it, as for a stored attention map. So later
    passes watch how they first use it.
    """

    def __init__(self) -> None:
        self.suspects: dict[str, tuple[int, str, int]] = {}
        """By path: the module's position, the attribute's name, and the id of the value that was put back."""
        self.lost: dict[str, None] = {}
        """The paths that have been warned of."""
        self.tables: set[str] = set()
        """The paths of the caches that each pass builds again."""
        self._faults: dict[str, str | None] = {}

    @classmethod
    def of(cls, model: Model) -> "PutBack":
        return model.caches.get("put_back") or model.caches.setdefault("put_back", cls())

    def watch(self, replacements: Replacements) -> dict[str, WatchedName]:
        """Watch the suspects in the replacement dicts. One that the user has set since is no longer a suspect."""
        self.suspects = {
            path: (k, name, old)
            for path, (k, name, old) in self.suspects.items()
            if id(replacements.originals[k].get(name, ABSENT)) == old
        }
        modules, dicts = replacements.modules, replacements.dicts
        return {path: watch(modules[k], dicts[k], name) for path, (k, name, _) in self.suspects.items()}

    def note(self, changes: list[Change], tables: list[Change], uses: dict[str, Use], mutable: Mutable) -> None:
        """Take what a pass has changed, and how it used the suspects. Warn of each lost value once.

        A table is watched for one pass. If that assigns it twice, it was the first value of something that moves on.
        """
        read_first = [path for path, use in uses.items() if use.is_read_first]
        for path in self.tables.intersection(uses):
            if path in read_first and uses[path].assignments < 2:
                read_first.remove(path)
            if path not in read_first:
                del self.suspects[path]
        changes = [change for change in changes if change.path not in self.lost]
        tables = [table for table in tables if table.path not in self.tables]
        self.tables.update(table.path for table in tables)
        for change in (*changes, *tables):
            self.suspects[change.path] = change.position, change.name, id(change.old)
            self._faults[change.path] = None if change.new is ABSENT else why_not_mutable(change.new)
        lost = sorted({*read_first, *(change.path for change in changes if change.is_running_value)})
        if not lost:
            return
        remedy = self._remedy(lost, mutable)
        for path in lost:
            self.lost[path] = None
            del self.suspects[path]
        warn(
            f"The forward pass changed {listing(lost)}. A step puts a module's plain attributes back, so the next "
            f"pass starts from the old value. {remedy}"
        )

    def _remedy(self, lost: list[str], mutable: Mutable) -> str:
        if mutable.has_mesh:
            return f"With a mesh, mutable= can't carry it. {ON_A_MESH}"
        if faults := [path for path in lost if self._faults[path]]:
            return (
                f"mutable= can't carry {faults[0]!r}, since it holds {self._faults[faults[0]]}. Keep its tensors and "
                "numbers in tuples, lists and dicts, or create the object before init."
            )
        positions = {self.suspects[path][0] for path in lost}
        beside = [path for path, (k, _, _) in self.suspects.items() if k in positions]
        paths = sorted(path for path in (*self.lost, *beside) if not self._faults[path])
        if len(paths) > 8:
            paths = [re.sub(r"(?<![^.])\d+(?=\.)", "*", path) for path in paths]
        globs = list(dict.fromkeys([*(as_globs(mutable.selector) or ()), *paths]))
        return f"To carry it over, pass mutable={globs!r} to make_train_step, or make it a buffer with register_buffer."
