"""Makes modules hold a state's tensors for a while, and puts them back exactly as they were."""

import threading
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._base import internals
from .._base.errors import listing, warn
from .._base.paths import join
from .attributes import ABSENT, Change, PassReport, changes_in, sort_changes
from .buffers import OVERWRITTEN, attributes_for, check_buffers_are_known, set_attribute, with_ties
from .hooks import drop_new_hooks, new_hooks
from .in_place import warn_of_edited_containers, warn_of_shared_memory
from .marks import mark_attribute
from .model import Model, Site, all_buffers
from .mutable import Mutable
from .mutable_value import Buffers, MutableValue, attributes_among
from .put_back import PutBack
from .replacements import Replacements
from .reservations import Reservation, active, check_this_thread_has, is_bound, lock
from .watched_name import WatchedName


def check_modules(model: Model, devices: Sequence[torch.device]) -> None:
    """Refuse modules that no longer fit a state whose leaves are on `devices`. Call this before making a `Binding`."""
    with lock:
        if active and is_bound(model):
            return model.check_unchanged(devices)
        if model.fsdp:
            model.fsdp.engine.settle()
        kept: Replacements | None = model.caches.get("replacements")
        if kept and kept.checked_devices == devices and kept.is_current():
            return
        model.check_unchanged(devices)
        if edited := model.caches.pop("edited_attributes", None):
            warn(
                f"This state is from before a step.edit that changed {listing(edited)}. Plain attributes live in the "
                "modules, so this state now runs with the edited ones. Use the state that step.edit returned."
            )
        if kept:
            kept.refresh()
        else:
            kept = model.caches["replacements"] = Replacements(model.sites)
        kept.checked_devices = devices


def note_edited_attributes(model: Model, paths: list[str]) -> None:
    """Make the next `check_modules` of `model` warn that `step.edit` has changed these plain attributes."""
    model.caches["edited_attributes"] = paths
    model.caches.pop("replacements", None)  # so that the check takes no shortcut


def may_have_changed(model: Model) -> bool:
    """Whether a module's attributes or a parameter's flags may have changed since the last call of this function."""
    if (kept := model.caches.get("replacements")) is None:
        return True
    was_seen, kept.is_change_seen = kept.is_change_seen, True
    return not was_seen


class Binding(Reservation):
    """A context in which each module has a replacement `__dict__`. Whatever is set on a module goes away with it.

    Entering it reserves the modules for this thread, and `bind` then gives them their tensors.
    """

    _undo_swap: ExitStack | None = None
    """Closing it gives FSDP2 the modules' own shards back."""

    def __init__(self, model: Model) -> None:
        self.model, self.thread = model, threading.get_ident()
        self.substitutes: dict[int, Tensor] = {}
        """What the modules hold in place of each plain tensor attribute, by the id of the original."""
        self._versions: list[int] | None = None
        self._changed: set[int] | None = None
        self._earlier: set[int] = set()
        """The positions of the modules that were changed before `_versions` was read."""
        self._extended: set[int] = set()
        """The positions of the modules that were given an attribute, or a buffer that they don't have."""
        self._attributes: dict[str, MutableValue] = {}
        self._watched: dict[str, WatchedName] = {}
        self._trials: dict[str, Change] = {}
        self._given: dict[str, Any] = {}
        """Each mutable attribute as it was given, with the object that its module got."""
        self._taken_on: list[tuple[nn.Module, str]] = []
        """The attributes that the state holds from this pass on."""

    def __enter__(self) -> Self:
        with lock:
            is_nested = active and check_this_thread_has(self.model)
            kept = None if is_nested else self.model.caches.get("replacements")
            self.replacements: Replacements = kept or Replacements(self.model.sites)
            self.modules, self.originals = self.replacements.modules, self.replacements.originals
            active.append(self)
        return self

    def bind(
        self, weights: Sequence[Tensor], buffers: Buffers, substitute: Callable[[Tensor], Tensor], owner: object = None
    ) -> Any:
        """Return the tree that `init` was given, holding these tensors.

        `substitute` gives what a module holds in place of a plain tensor attribute. A forward pass gives an `owner`,
        as in `PassReport`, or True. It is then watched for the attributes that earlier passes changed in vain.
        """
        if buffers and (attributes := attributes_among(buffers)):
            self._attributes, buffers = attributes, {p: b for p, b in buffers.items() if p not in attributes}
        if self.model.fsdp:
            self._undo_swap = ExitStack()
            weights = self.model.fsdp.swap_in(weights, self._undo_swap)
        replacements, self._weights, self._buffers = self.replacements, weights, buffers
        if replacements.new_buffers:
            check_buffers_are_known(self.model, buffers)
        self._container_copies, self._first_hook = replacements.copy_containers(), RemovableHandle.next_id
        for _, _, tensor in replacements.tensors:
            if id(tensor) not in self.substitutes:
                self.substitutes[id(tensor)] = substitute(tensor)
        with lock:
            replacements.set_parameters(weights)
            for k, name, tensor in replacements.tensors:
                replacements.dicts[k][name] = self.substitutes[id(tensor)]
            for path, buffer in with_ties(self.model, buffers).items() if buffers else ():
                table, name = replacements.buffer_slots.get(path) or self._new_buffer_slot(path)
                table[name] = buffer
            if self._attributes or OVERWRITTEN in self.model.caches:
                self._bind_attributes()
            if owner and (put_back := self.model.caches.get("put_back")):
                self._watch(put_back, owner)
            self._versions = replacements.versions()
            replacements.swap(replacements.dicts)
        if self.model.fsdp:
            self.model.fsdp.engine.find_roots()
        return self.model.given(weights)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        try:
            if self._undo_swap:
                self._undo_swap.close()
        finally:
            with lock:
                if self._versions is not None:
                    self._unbind(failed=error is not None)
                active.remove(self)

    def changed(self) -> set[int]:
        """The positions of the modules on which something has been set since `bind`, even if it was set back."""
        return set() if self._versions is None else self.replacements.changed_since(self._versions) | self._earlier

    def swap_parameters(self, weights: Sequence[Tensor]) -> Callable[[], None]:
        """Give the bound modules other weights. Returns the undo function."""
        fill, held = self.replacements.fill_parameters, self.replacements.held_parameters()
        self.unnoticed(fill, map(weights.__getitem__, self.replacements.leaf_ids))
        return partial(self.unnoticed, fill, held)

    def unnoticed(self, change: Callable[..., object], *args: Any) -> None:
        """Make a change to the bound modules that is not the pass's. The caller undoes it before `finish`."""
        self._earlier = self.changed()
        change(*args)
        self._versions = self.replacements.versions()

    def finish(self, mutable: Mutable, assignable: Container[int], report: PassReport) -> Buffers:
        """After a pass: return the buffers and mutable attributes that the modules hold, and warn of what is lost.

        `assignable` has the ids of the leaves that the pass may have replaced.
        """
        if self.model.fsdp:
            self.model.fsdp.engine.settle()
        self._changed = changed = self.changed()
        read_first = self._end_watches() if self._watched else []
        if changed:
            _check_parameters_and_children([self.model.sites[k] for k in sorted(changed)], self._weights, assignable)
            now, ties = dict(all_buffers(self.model.sites)), self.model.buffer_ties
            buffers: Buffers = {path: b for path, b in now.items() if path not in ties or now.get(ties[path]) is not b}
        else:
            buffers = dict(self._buffers)
        for path in self._attributes:
            k, name = self._locate(path)
            if (value := self.replacements.dicts[k].get(name, ABSENT)) is not ABSENT:
                buffers[path] = MutableValue.of(value, path)
            elif path not in buffers:
                raise RuntimeError(f"The forward pass deleted the mutable attribute {path!r}. Set it to None instead.")
        if changed or self.substitutes or read_first or self._trials:
            self._settle_attributes(buffers, read_first, mutable, report)
        if report.is_from_data:
            warn_of_shared_memory(self.model, self.originals, buffers, self._given, assignable)
            warn_of_edited_containers(self.model, self.replacements.containers, self._container_copies, buffers)
        return buffers

    def _settle_attributes(self, buffers: Buffers, read_first: list[str], mutable: Mutable, report: PassReport) -> None:
        """Add to `buffers` the attributes that the state takes on, and tell `PutBack` of the others."""
        put_back, lost, tables = PutBack.of(self.model), list[Change](), list[Change]()
        for site, changes in self._changes(self._changed or set(), report, buffers):
            has_moved = self._has_moved_buffer(site, buffers)
            carried, rebuilt, others = sort_changes(changes, mutable, report, has_moved, put_back.tables)
            buffers |= {change.path: MutableValue.of(change.new, change.path) for change in carried}
            self._taken_on += [(site.module, c.name) for c in carried]
            lost, tables = lost + others, tables + rebuilt
        put_back.note_tables(tables, report.owner)
        lost += put_back.judge_trials(self._trials, self.replacements.dicts)
        if lost or read_first:
            put_back.note(lost, [path for path in read_first if path not in buffers], mutable)

    def _changes(self, changed: set[int], report: PassReport, held: Buffers) -> Iterator[tuple[Site, list[Change]]]:
        """By module. A flag that says that hooks were added is left out, since it must go when the hooks do."""
        replacements, has_new_hooks = self.replacements, any(new_hooks(self.modules, self._first_hook))
        copies = zip(replacements.containers, self._container_copies) if changed else ()
        old_items = {id(attribute.value): items for attribute, items in copies if items is not None}
        for k in sorted(changed | {k for k, _, _ in replacements.tensors}):
            site, dicts = self.model.sites[k], (self.originals[k], replacements.dicts[k])
            found = changes_in(k, site, *dicts, self.substitutes, old_items, report.was_edited)
            found = (change for change in found if change.path not in self._trials)
            if changes := [c for c in found if c.path not in held and not (has_new_hooks and c.new is True)]:
                yield site, changes

    def _has_moved_buffer(self, site: Site, now: Buffers) -> bool:
        paths = [path for name in internals.buffer_table(site.module) if (path := join(site.path, name)) in now]
        return any(now[path] is not self._buffers.get(path) or internals.was_written(now[path]) for path in paths)

    def _bind_attributes(self) -> None:
        values = attributes_for(self.model, self._attributes)
        self._attributes = {path: value for path, value in values.items() if value is not None}
        for path, attribute in values.items():
            k, name = self._locate(path)
            set_attribute(self.replacements.dicts[k], name, attribute)
            self._given[path] = attribute, self.replacements.dicts[k].get(name)

    def _watch(self, put_back: PutBack, owner: object) -> None:
        self._watched = put_back.watch(self.replacements)
        self._extended.update(k for k, _, _ in put_back.suspects.values())
        for path, trial in put_back.start_trials(owner).items():
            if path not in self._attributes and self.originals[trial.position].get(trial.name) is None:
                k, name = self._locate(path)
                self._trials[path] = trial._replace(new=trial.old.clone().value())
                self.replacements.dicts[k][name] = self._trials[path].new

    def _end_watches(self) -> list[str]:
        """Returns the paths of the watched attributes that the pass read before it assigned them."""
        read_first = [path for path, key in self._watched.items() if key.first_use == "read"]
        for path, key in self._watched.items():
            if not key.is_set:
                self.replacements.dicts[self._locate(path)[0]].pop(key, None)
        return read_first

    def _locate(self, path: str) -> tuple[int, str]:
        """The position of an attribute's module, which is marked to be reset, and the attribute's name."""
        owner, _, name = path.rpartition(".")
        self._extended.add(k := self.model.positions[owner])
        return k, name

    def _new_buffer_slot(self, path: str) -> tuple[dict[str, Any], str]:
        """Make room for a buffer that an earlier forward pass registered, and that only the state has."""
        owner, _, name = path.rpartition(".")
        if (k := self.model.positions.get(owner)) is None:
            return {}, name
        self._extended.add(k)
        self.replacements.dicts[k].pop(name, None)
        return self.replacements.dicts[k][internals.MODULE_TABLES[1]], name

    def _unbind(self, failed: bool) -> None:
        replacements = self.replacements
        changed = self.changed() if self._changed is None else self._changed
        if failed or changed:
            self._refill_containers(replaced_only=not failed)
        if active[-1] is not self and self._hand_over():
            return
        replacements.swap(self.originals)
        if changed or self._extended:
            replacements.reset(changed | self._extended)
        replacements.set_parameters(None)
        for table, name in replacements.buffer_slots.values():
            table[name] = None
        for k, name, tensor in replacements.tensors:
            replacements.dicts[k][name] = tensor
        drop_new_hooks(self.modules, self._first_hook)
        for module, name in self._taken_on:
            mark_attribute(module, name)

    def _hand_over(self) -> bool:
        """Unbind beneath a later binding that outlives this one, as in a generator. False if there is none.

        The later binding then gives the modules that both hold their original attributes back.
        """
        later = [other for other in active[active.index(self) + 1 :] if other.holds(self.model)]
        if not later:
            return False
        for module, original in zip(self.replacements.modules, self.originals):
            if successor := next((other for other in later if id(module) in other.positions), None):
                successor.originals[successor.positions[id(module)]] = original
            else:
                object.__setattr__(module, "__dict__", original)
        self.model.caches.pop("replacements", None)
        drop_new_hooks(self.modules, self._first_hook)
        return True

    def _refill_containers(self, replaced_only: bool) -> None:
        """Undo edits of lists and dicts. One that a pass filled and then replaced would come back with stale items."""
        for (k, name, container), items in zip(self.replacements.containers, self._container_copies):
            if items is not None and not (replaced_only and self.replacements.dicts[k].get(name) is container):
                container.clear()
                (container.extend if type(container) is list else container.update)(items)


def _check_parameters_and_children(
    sites: Iterable[Site], weights: Sequence[Tensor], assignable: Container[int]
) -> None:
    """Refuse a parameter that a pass has assigned in place of `weights`, and warn of a layer that it has created."""
    for site in sites:
        for name, param in internals.parameter_table(site.module).items():
            i = site.params.get(name)
            if param is not (None if i is None else weights[i]) and (param is None or i not in assignable):
                raise RuntimeError(
                    f"loss_fn assigned the parameter {join(site.path, name)!r}. A step can't keep that: create it "
                    "before init, make it a buffer, or if it is frozen, name it in mutable=."
                )
        known = set(map(id, weights)) if internals.child_table(site.module) != site.children else set()
        for name, child in internals.child_table(site.module).items() if known else ():
            if child is not None and any(p.requires_grad and id(p) not in known for p in child.parameters()):
                warn(
                    f"The forward pass created the submodule {join(site.path, name)!r}, which the step neither "
                    "trains nor keeps. Run one forward pass before init."
                )
            elif (old := site.children.get(name)) is not None and type(child) is not type(old):
                warn(
                    f"The forward pass replaced the submodule {join(site.path, name)!r}, which a step puts back. "
                    "Replace it between steps, with step.edit(state, fn)."
                )
