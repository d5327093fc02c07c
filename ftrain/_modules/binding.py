"""Makes modules hold a state's tensors for a while, and puts them back exactly as they were."""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._base import internals
from .._base.errors import listing, warn
from .._base.paths import join
from .model import Model, all_buffers, changed_after_init
from .replacements import Replacements

_HOOK_TABLES = [name for name, table in vars(nn.Module()).items() if "hooks" in name and isinstance(table, dict)]

_active: list["Binding"] = []
"""Oldest first."""
_lock = threading.RLock()


def check_modules(model: Model, devices: Sequence[torch.device]) -> None:
    """Refuse modules that no longer fit a state whose leaves are on `devices`. Call this before making a `Binding`."""
    with _lock:
        if _active and is_bound(model):
            return model.check_unchanged(devices)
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


def may_have_new_requires_grad(model: Model) -> bool:
    """Whether a parameter's `requires_grad` may have changed since the last call of this function."""
    if (kept := model.caches.get("replacements")) is None:
        return bool(model.sites)
    was_checked, kept.is_requires_grad_checked = kept.is_requires_grad_checked, True
    return not was_checked


def is_bound(model: Model) -> bool:
    with _lock:
        return any(binding.holds(model) for binding in _active)


class Binding:
    """A context in which each module has a replacement `__dict__`. Whatever is set on a module goes away with it.

    Entering it reserves the modules for this thread, and `bind` then gives them their tensors.
    """

    def __init__(self, model: Model) -> None:
        self.model, self._thread = model, threading.get_ident()
        self.substitutes: dict[int, Tensor] = {}
        """What the modules hold in place of each plain tensor attribute, by the id of the original."""
        self._versions: list[int] | None = None
        self._changed: set[int] | None = None
        self._extended: set[int] = set()
        """The positions of the modules that were given a buffer that they don't have."""

    def __enter__(self) -> Self:
        with _lock:
            others = _active and [other for other in _active if other.holds(self.model)]
            if others and any(other._thread != self._thread for other in others):
                raise RuntimeError(
                    "Another thread has these modules in a step or in bind, and a module holds one set of weights at a "
                    "time. Give that thread a copy: `with ftrain.bind(state) as model: twin = copy.deepcopy(model)`."
                )
            kept = None if others else self.model.caches.get("replacements")
            self.replacements: Replacements = kept or Replacements(self.model.sites)
            self._originals = self.replacements.originals
            _active.append(self)
        return self

    def bind(
        self, weights: Sequence[Tensor], buffers: Mapping[str, Tensor], substitute: Callable[[Tensor], Tensor]
    ) -> Any:
        """Return the tree that `init` was given, holding these tensors.

        `substitute` gives what a module holds in place of a plain tensor attribute.
        """
        replacements, self._weights, self._buffers = self.replacements, weights, buffers
        if replacements.new_buffers:
            check_buffers_are_known(self.model, buffers)
        self._container_copies, self._first_hook = replacements.copy_containers(), RemovableHandle.next_id
        for _, _, tensor in replacements.tensors:
            if id(tensor) not in self.substitutes:
                self.substitutes[id(tensor)] = substitute(tensor)
        with _lock:
            replacements.set_parameters(weights)
            for k, name, tensor in replacements.tensors:
                replacements.dicts[k][name] = self.substitutes[id(tensor)]
            for path, buffer in with_ties(self.model, buffers).items() if buffers else ():
                table, name = replacements.buffer_slots.get(path) or self._new_buffer_slot(path)
                table[name] = buffer
            self._versions = replacements.versions()
            replacements.swap(replacements.dicts)
        return self.model.given(weights)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        with _lock:
            if self._versions is not None:
                self._unbind(failed=error is not None)
            _active.remove(self)

    def holds(self, model: Model) -> bool:
        if model is self.model:
            return bool(model.sites)
        return any(id(site.module) in self._positions for site in model.sites)

    def changed(self) -> set[int]:
        """The positions of the modules on which something has been set since `bind`, even if it was set back."""
        return set() if self._versions is None else self.replacements.changed_since(self._versions)

    def finish(self, was_edited: Callable[[Tensor, Tensor], bool]) -> dict[str, Tensor]:
        """After a pass: warn of what it stored outside buffers, and return the buffers that the modules hold.

        `was_edited(tensor, substitute)` is whether the pass wrote to the substitute of a plain tensor attribute.
        """
        self._changed = changed = self.changed()
        if changed or self.substitutes:
            self._check_nothing_is_lost(sorted(changed | {k for k, _, _ in self.replacements.tensors}), was_edited)
        if not changed:
            return dict(self._buffers)
        now, ties = dict(all_buffers(self.model.sites)), self.model.buffer_ties
        return {path: buffer for path, buffer in now.items() if path not in ties or now.get(ties[path]) is not buffer}

    @cached_property
    def _positions(self) -> dict[int, int]:
        return {id(module): k for k, module in enumerate(self.replacements.modules)}

    def _new_buffer_slot(self, path: str) -> tuple[dict[str, Any], str]:
        """Make room for a buffer that an earlier forward pass registered, and that only the state has."""
        owner, _, name = path.rpartition(".")
        k = next((k for k, site in enumerate(self.model.sites) if site.path == owner), None)
        if k is None:
            return {}, name
        self._extended.add(k)
        self.replacements.dicts[k].pop(name, None)
        return self.replacements.dicts[k][internals.MODULE_TABLES[1]], name

    def _unbind(self, failed: bool) -> None:
        replacements = self.replacements
        changed = self.changed() if self._changed is None else self._changed
        if failed or changed:
            self._refill_containers(replaced_only=not failed)
        if _active[-1] is not self and self._hand_over():
            return
        replacements.swap(self._originals)
        if changed or self._extended:
            replacements.reset(changed | self._extended)
        replacements.set_parameters(None)
        for table, name in replacements.buffer_slots.values():
            table[name] = None
        for k, name, tensor in replacements.tensors:
            replacements.dicts[k][name] = tensor
        self._drop_new_hooks()

    def _hand_over(self) -> bool:
        """Unbind beneath a later binding that outlives this one, as in a generator. False if there is none.

        The later binding then gives the modules that both hold their original attributes back.
        """
        later = [other for other in _active[_active.index(self) + 1 :] if other.holds(self.model)]
        if not later:
            return False
        for module, original in zip(self.replacements.modules, self._originals):
            if successor := next((other for other in later if id(module) in other._positions), None):
                successor._originals[successor._positions[id(module)]] = original
            else:
                object.__setattr__(module, "__dict__", original)
        self.model.caches.pop("replacements", None)
        self._drop_new_hooks()
        return True

    def _refill_containers(self, replaced_only: bool) -> None:
        """Undo edits of lists and dicts. One that a pass filled and then replaced would come back with stale items."""
        for (k, name, container), items in zip(self.replacements.containers, self._container_copies):
            if items is not None and not (replaced_only and self.replacements.dicts[k].get(name) is container):
                container.clear()
                (container.extend if type(container) is list else container.update)(items)

    def _drop_new_hooks(self) -> None:
        """A model that adds its hooks once and sets a flag would otherwise add them again at every step."""
        for module in self.replacements.modules if RemovableHandle.next_id != self._first_hook else ():
            for table in filter(None, map(vars(module).get, _HOOK_TABLES)):
                for key in [key for key in table if isinstance(key, int) and key >= self._first_hook]:
                    del table[key]

    def _check_nothing_is_lost(self, positions: list[int], was_edited: Callable[[Tensor, Tensor], bool]) -> None:
        lost = []
        for k in positions:
            site = self.model.sites[k]
            for name, param in internals.parameter_table(site.module).items():
                if param is not (None if (i := site.params.get(name)) is None else self._weights[i]):
                    raise RuntimeError(
                        f"loss_fn assigned the parameter {join(site.path, name)!r}. A step can't keep that: create it "
                        "before init, or make it a buffer."
                    )
            attributes = vars(site.module)
            for name, old in self._originals[k].items():
                if (new := attributes.get(name)) is not old and name != "training" and not site.derives(name):
                    is_untouched = new is self.substitutes.get(id(old), old) and not was_edited(old, new)
                    if not is_untouched and _is_running_value(old, new):
                        lost.append(join(site.path, name))
        if lost:
            warn(
                f"The forward pass changed {listing(lost)}. A step puts a module's plain attributes back, so the next "
                "step starts from the old value. If it should carry over, make it a buffer with register_buffer."
            )


def with_ties(model: Model, buffers: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """The buffers by path, with each tied buffer under all its paths."""
    if not model.buffer_ties:
        return buffers
    return {path: buffers[first] for path, first in model.buffer_ties.items() if first in buffers} | dict(buffers)


def buffer_tables(model: Model, buffers: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """The buffers by the path of their module, and then by their name in it."""
    tables: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for path, buffer in with_ties(model, buffers).items():
        owner, _, name = path.rpartition(".")
        tables[owner][name] = buffer
    return tables


def check_buffers_are_known(model: Model, buffers: Mapping[str, Tensor]) -> None:
    """Refuse a buffer that the user registered after `init`, and that is not among a state's `buffers`."""
    known = with_ties(model, buffers)
    for site in model.sites:
        for name in internals.buffer_table(site.module):
            if name not in site.buffer_names and join(site.path, name) not in known:
                raise changed_after_init(site, name, "registered as a buffer")


def _is_running_value(old: Any, new: Any) -> bool:
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return old.shape == new.shape and not (old.requires_grad or new.requires_grad or old.is_inference())
    return isinstance(old, int | float) and (isinstance(new, Tensor) or (isinstance(new, int | float) and new != old))
