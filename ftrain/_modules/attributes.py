"""Finds the plain attributes that a forward pass has changed, and chooses those that the state carries."""

import types
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import tree
from .._base.paths import join
from .._base.tensors import is_readable
from .model import STOCK, Site
from .mutable import Mutable
from .mutable_value import MutableValue, why_not_mutable

ABSENT: Any = object()
_A_MODE = object()
"""Stands for a new value of `training`, which no state carries."""
_NUMBERS = (int, float, np.number, np.bool_)


class Change(NamedTuple):
    """An attribute of the module at `position` among the sites. Either value may be `ABSENT`."""

    position: int
    name: str
    path: str
    old: Any
    new: Any
    is_in_place: bool

    @property
    def is_running_value(self) -> bool:
        """Whether a number, or a tensor that has no graph, took a new value of the same shape."""
        old, new = self.old, self.new
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            has_graph = old.requires_grad or new.requires_grad
            return not old.is_inference() and (self.is_in_place or (old.shape == new.shape and not has_graph))
        is_plain = isinstance(new, _NUMBERS) or (isinstance(new, Tensor) and not new.requires_grad)
        return isinstance(old, _NUMBERS) and is_plain

    @property
    def old_tensors(self) -> list[Tensor]:
        """Without those that an evaluation left behind, which a forward pass must replace."""
        return [leaf for leaf in tree.leaves(self.old) if isinstance(leaf, Tensor) and not leaf.is_inference()]

    @property
    def new_tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree.leaves(self.new) if isinstance(leaf, Tensor)]


class PassReport(NamedTuple):
    """What the engine knows of a forward pass."""

    was_edited: Callable[[Tensor, Tensor], bool]
    """Given a plain tensor attribute and its substitute, whether the pass wrote to the substitute."""
    is_from_data: Callable[[Tensor], bool] | None
    """Whether a tensor was computed from the weights or the arguments. None if the pass wasn't followed."""
    owner: object
    """Stands for the loss and its precision. None unless the pass is eager."""
    may_carry_unasked: bool
    """False in a trace, in a transform and under `per_example`, where a state can't change its structure."""


def changes_in(
    position: int,
    site: Site,
    before: Mapping[str, Any],
    now: Mapping[str, Any],
    substitutes: Mapping[int, Tensor],
    old_items: Mapping[int, Any],
    was_edited: Callable[[Tensor, Tensor], bool],
) -> Iterable[Change]:
    """Compare a module's `__dict__` with its replacement, which got `substitutes` for its tensors.

    `old_items` has a copy of each list and dict by id, since the pass may have edited one before replacing it.
    """
    if now.get("training", site.training) != site.training:
        yield Change(position, "training", join(site.path, "training"), before["training"], _A_MODE, False)
    for name in (now.keys() | before.keys()) - STOCK:
        old, new = before.get(name, ABSENT), now.get(name, ABSENT)
        if new is old or site.derives(name) or (new is ABSENT and hasattr(site.module, name)) or _same_method(old, new):
            continue
        is_in_place = new is substitutes.get(id(old), ABSENT) and new is not ABSENT
        if (
            not old.is_inference() and was_edited(old, new)
            if is_in_place
            else not are_equal(old_items.get(id(old), old), new)
        ):
            yield Change(position, str(name), join(site.path, str(name)), old, new, is_in_place)


def sort_changes(
    changes: list[Change], mutable: Mutable, report: PassReport, has_moved_buffer: bool, known_tables: Container[str]
) -> tuple[list[Change], list[Change], list[Change]]:
    """Sort one module's changes: carried in the state, built again by each pass, and put back though maybe missed.

    A *table* is a cache that depends on no weight, argument or random number. One that a pass builds from nothing can
    be built again. One that replaces an older table, or comes with a number, may depend on the passes before. So that
    is carried unasked with the number, as is an attribute that changes along with a buffer.
    """
    tables = {change.path: change for change in changes if _is_table(change, report, known_tables)}
    # A number may be the table's length, or a count.
    has_numbers = any(not change.new_tensors and change.new is not _A_MODE for change in changes)
    is_rebuilt = not (has_moved_buffer or has_numbers or any(table.old_tensors for table in tables.values()))
    carried, rebuilt, put_back = list[Change](), list[Change](), list[Change]()
    for change in changes:
        can_hold = change.new is not ABSENT and not why_not_mutable(change.new)
        is_cache = can_hold and bool(tables) and (change.path in tables or not change.new_tensors)
        is_companion = can_hold and has_moved_buffer and not any(t.requires_grad for t in change.new_tensors)
        is_unasked = ((is_cache and not is_rebuilt) or is_companion) and report.may_carry_unasked
        is_asked = change.new is not ABSENT and change.new is not _A_MODE and mutable.takes(change.path, change.new)
        if not mutable.has_mesh and (is_unasked or (is_asked and (can_hold or mutable.spells_out(change.path)))):
            carried.append(change)
        else:
            (rebuilt if change.path in tables and not has_moved_buffer else put_back).append(change)
    return carried, rebuilt, put_back


def _is_table(change: Change, report: PassReport, known_tables: Container[str]) -> bool:
    tensors, old_shapes = change.new_tensors, [tensor.shape for tensor in change.old_tensors]
    if not tensors or any(t.requires_grad or not t.ndim for t in tensors) or old_shapes == [t.shape for t in tensors]:
        return False
    if report.is_from_data is None:
        return bool(old_shapes) or change.path in known_tables
    return not any(map(report.is_from_data, tensors))


def _same_method(old: Any, new: Any) -> bool:
    return isinstance(new, types.MethodType) and old == new


def are_equal(old: Any, new: Any) -> bool:
    """Whether a new value is the old one again, at most in another dtype. Tensors on a device are not compared."""
    if old is ABSENT or new is ABSENT or why_not_mutable(old) or why_not_mutable(new):
        return False
    if isinstance(old, _NUMBERS) and isinstance(new, _NUMBERS):
        return bool(old == new)
    before, after = MutableValue.of(old, ""), MutableValue.of(new, "")
    return before.skeleton == after.skeleton and all(map(_has_same_values, before.tensors, after.tensors))


def _has_same_values(old: Tensor, new: Tensor) -> bool:
    if old is new:
        return True
    can_compare = all(is_readable(t) and t.layout == torch.strided and not t.is_nested for t in (old, new))
    is_cast = old.dtype == new.dtype or (old.is_floating_point() and new.is_floating_point())
    return can_compare and is_cast and old.shape == new.shape and torch.equal(old.to(new.dtype), new)
