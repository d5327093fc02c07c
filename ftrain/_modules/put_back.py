"""Warns of the plain attributes that a step puts back, where that makes a difference to training."""

import re
from collections import defaultdict
from typing import Any

from .._base import internals
from .._base.containers import tensors_in
from .._base.errors import listing, warn
from .._base.selectors import as_globs
from .attributes import ABSENT, Change, are_equal
from .model import Model
from .mutable import ON_A_MESH, Mutable
from .mutable_value import MutableValue, why_not_mutable
from .replacements import Replacements
from .watched_name import WatchedName, watch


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
        self._trials: dict[object, dict[str, Change]] = defaultdict(dict)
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

    def note(self, changes: list[Change], read_first: list[str], mutable: Mutable) -> None:
        """Take what a pass has changed, and the suspects whose old values it read. Warn of each lost value once."""
        changes = [change for change in changes if change.path not in self.lost]
        for change in changes:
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

    def note_tables(self, tables: list[Change], owner: object) -> None:
        """Keep each new table for the next pass of the same `owner`, which shows whether it is really a cache."""
        for table in tables:
            if table.path not in self.tables and owner is not None:
                self._trials[owner][table.path] = table._replace(old=MutableValue.of(table.new, table.path).clone())
        self.tables.update(table.path for table in tables)

    def start_trials(self, owner: object) -> dict[str, Change]:
        """By path, the tables that this pass gets as the last one left them, each as a `MutableValue` in `old`."""
        return self._trials.pop(owner, {}) if self._trials else {}

    def judge_trials(self, trials: dict[str, Change], dicts: list[dict[str, Any]]) -> list[Change]:
        """Return the tables to which the pass gave other values of the same shapes. Those are running values."""
        moved = []
        for path, trial in trials.items():
            given, now = trial.new, dicts[trial.position].get(trial.name)
            pairs = list(zip(trial.old.tensors, tensors_in(now)))
            is_alike = all((old.shape, old.dtype) == (new.shape, new.dtype) for old, new in pairs)
            is_kept = now is given and not any(internals.was_written(new) for _, new in pairs)
            if is_alike and not is_kept and not are_equal(trial.old.value(), now):
                self.tables.discard(path)
                moved += [trial._replace(old=old, new=new, is_in_place=True) for old, new in pairs[:1]]
        return moved

    def _remedy(self, lost: list[str], mutable: Mutable) -> str:
        others = [path for path in lost if not _is_mode(path)]
        for_modes = "Set the mode at the start of the loss, or between steps, and then call step.init(state)."
        remedies = [self._how_to_carry(others, mutable)] if others else []
        return " ".join(remedies + [for_modes] * (others != lost))

    def _how_to_carry(self, lost: list[str], mutable: Mutable) -> str:
        if mutable.has_mesh:
            return f"With a mesh, mutable= can't carry it. {ON_A_MESH}"
        if faults := [path for path in lost if self._faults[path]]:
            return (
                f"mutable= can't carry {faults[0]!r}, since it holds {self._faults[faults[0]]}. Keep its tensors and "
                "numbers in tuples, lists and dicts, or create the object before init."
            )
        positions = {self.suspects[path][0] for path in lost}
        beside = [path for path, (k, _, _) in self.suspects.items() if k in positions]
        paths = sorted(path for path in (*self.lost, *beside) if not self._faults[path] and not _is_mode(path))
        if len(paths) > 8:
            paths = [re.sub(r"(?<![^.])\d+(?=\.)", "*", path) for path in paths]
        globs = list(dict.fromkeys([*(as_globs(mutable.selector) or ()), *paths]))
        return f"To carry it over, pass mutable={globs!r} to make_train_step, or make it a buffer with register_buffer."


def _is_mode(path: str) -> bool:
    return path.rpartition(".")[2] == "training"
