"""Makes modules hold a state's tensors for a while, and puts them back exactly as they were."""

import copy
import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._base import internals
from .._base.errors import listing, warn
from .._base.paths import join
from .._base.tensors import is_readable
from .model import Model, Site, all_buffers

_HOOK_TABLES = [name for name, table in vars(nn.Module()).items() if "hooks" in name and isinstance(table, dict)]

_MOST_ITEMS = 256
"""A longer list or dict is data, such as a vocabulary, and isn't worth a copy at every step."""

_active: list["Binding"] = []
"""Oldest first."""
_lock = threading.RLock()


class Binding:
    """The modules of a model while each has a stand-in `__dict__`. Whatever is set on them goes away with it."""

    def __init__(
        self,
        model: Model,
        weights: Sequence[Tensor],
        buffers: Mapping[str, Tensor],
        attribute: Callable[[Tensor], Tensor],
    ) -> None:
        """`attribute` gives the stand-in for a plain tensor attribute."""
        self.model, self.weights, self._buffers, self._attribute = model, weights, buffers, attribute
        self._thread = threading.get_ident()
        self._originals: dict[int, dict[str, Any]] = {}
        """The `__dict__` to give back to each module, by its id."""
        self._stand_ins: dict[int, Tensor] = {}
        self._first_values: dict[str, list[Any]] = {}
        """What each module's stand-in `__dict__` held at first, by its path."""
        self._containers: list[tuple[nn.Module, str, Any, Any]] = []
        """Each list or dict that is a plain attribute: its module, its name, itself, and a copy."""

    @contextmanager
    def applied(self) -> Iterator[Any]:
        """Yields the tree that `init` was given."""
        tables = buffer_tables(self.model, self._buffers)
        with _lock:
            if any(other._thread != self._thread and other.holds(self.model) for other in _active):
                raise RuntimeError(
                    "Another thread has these modules in a step or in bind, and a module holds one set of weights at a "
                    "time. Give that thread a copy: `with ftrain.bind(state) as model: twin = copy.deepcopy(model)`."
                )
            self.model.check_buffers(tables)
            self._originals = {id(site.module): vars(site.module) for site in self.model.sites}
            _active.append(self)
        first_hook = RemovableHandle.next_id
        try:
            for site in self.model.sites:
                _set_attributes(site.module, self._stand_in(site, self._originals[id(site.module)], tables[site.path]))
            yield self.model.given(self.weights)
        except BaseException:
            self._refill(replaced_only=False)
            raise
        else:
            self._refill(replaced_only=True)
        finally:
            with _lock:
                self._restore()
            for site in self.model.sites if RemovableHandle.next_id != first_hook else ():
                _drop_hooks(site.module, first_hook)

    def holds(self, model: Model) -> bool:
        return any(id(site.module) in self._originals for site in model.sites)

    def _refill(self, replaced_only: bool) -> None:
        """Undo edits of lists and dicts. One that a pass filled and then replaced would come back with stale items."""
        for module, name, container, items in self._containers:
            if not replaced_only or vars(module).get(name) is not container:
                container.clear()
                (container.extend if type(container) is list else container.update)(items)

    def _restore(self) -> None:
        """A later binding may outlive this one, as in a generator. It then gives the module its own attributes back."""
        later = _active[_active.index(self) + 1 :]
        for site in self.model.sites:
            key = id(site.module)
            if later and (successor := next((other for other in later if key in other._originals), None)):
                successor._originals[key] = self._originals[key]
            else:
                _set_attributes(site.module, self._originals[key])
        _active.remove(self)

    def _stand_in(self, site: Site, original: dict[str, Any], buffers: dict[str, Tensor]) -> dict[str, Any]:
        attributes = dict(original)
        for name, value in original.items():
            if (kind := type(value)) is Tensor:
                if id(value) not in self._stand_ins:
                    self._stand_ins[id(value)] = self._attribute(value)
                attributes[name] = self._stand_ins[id(value)]
            elif (kind is list or kind is dict) and name not in internals.MODULE_TABLES and len(value) <= _MOST_ITEMS:
                self._containers.append((site.module, name, value, value.copy()))
        for table in internals.MODULE_TABLES:
            attributes[table] = own.copy() if type(own := original[table]) in (dict, set) else copy.copy(own)
        parameters, buffer_table = (attributes[table] for table in internals.MODULE_TABLES[:2])
        parameters.update({name: self.weights[i] for name, i in site.params.items() if i is not None})
        buffer_table.update(dict.fromkeys(buffer_table), **buffers)
        for name in buffers:
            attributes.pop(name, None)
        if "training" in attributes:
            attributes["training"] = site.training
        self._first_values[site.path] = list(attributes.values())
        return attributes

    def buffers(self) -> dict[str, Tensor]:
        """The buffers that the modules hold now. Those that are still tied count once."""
        now = dict(all_buffers(self.model.sites))
        ties = self.model.buffer_ties
        return {path: buffer for path, buffer in now.items() if path not in ties or now.get(ties[path]) is not buffer}

    def check_nothing_is_lost(self) -> None:
        """Speak up about what a forward pass stored outside buffers, which is about to be dropped."""
        lost = []
        for site in self.model.sites:
            attributes, original = vars(site.module), self._originals[id(site.module)]
            for name, param in internals.parameter_table(site.module).items():
                if param is not (None if (i := site.params.get(name)) is None else self.weights[i]):
                    raise RuntimeError(
                        f"loss_fn assigned the parameter {join(site.path, name)!r}. A step can't keep that: create it "
                        "before init, or make it a buffer."
                    )
            first = self._first_values[site.path]
            is_same = len(attributes) == len(first) and all(map(operator.is_, attributes.values(), first))
            for name, old in () if is_same and not self._stand_ins else original.items():
                if (new := attributes.get(name)) is not old and name != "training":
                    is_untouched = new is self._stand_ins.get(id(old), old) and not _was_edited(old, new)
                    if not is_untouched and _is_running_value(old, new):
                        lost.append(join(site.path, name))
        if lost:
            warn(
                f"The forward pass changed {listing(lost)}. A step puts a module's plain attributes back, so the next "
                "step starts from the old value. If it should carry over, make it a buffer with register_buffer."
            )


def buffer_tables(model: Model, buffers: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Buffers by the path of their module and their name in it, with the tied ones at each of their places."""
    tables: dict[str, dict[str, Tensor]] = defaultdict(dict)
    tied = {path: buffers[first] for path, first in model.buffer_ties.items() if first in buffers}
    for path, buffer in (tied | dict(buffers)).items():
        owner, _, name = path.rpartition(".")
        tables[owner][name] = buffer
    return tables


def is_bound(model: Model) -> bool:
    with _lock:
        return any(binding.holds(model) for binding in _active)


def _set_attributes(module: nn.Module, attributes: dict[str, Any]) -> None:
    object.__setattr__(module, "__dict__", attributes)


def _drop_hooks(module: nn.Module, first: int) -> None:
    """Those from this id on. A model that adds its hooks once and sets a flag would add them again at every step."""
    for table in filter(None, map(vars(module).get, _HOOK_TABLES)):
        for key in [key for key in table if isinstance(key, int) and key >= first]:
            del table[key]


def _was_edited(old: Tensor, stand_in: Any) -> bool:
    """An edit through `.data` shows only in the values, which are compared where that needs no wait."""
    if internals.was_written(stand_in):
        return True
    can_compare = is_readable(old) and is_readable(stand_in) and old.layout == torch.strided
    return can_compare and not torch.equal(old, stand_in) and not old.isnan().any()


def _is_running_value(old: Any, new: Any) -> bool:
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return old.shape == new.shape and not (old.requires_grad or new.requires_grad or old.is_inference())
    return isinstance(old, int | float) and (isinstance(new, Tensor) or (isinstance(new, int | float) and new != old))
