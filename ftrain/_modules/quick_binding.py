"""`QuickBinding`: the modules' `__dict__`s for one state, built once, so that binding them again is only a swap."""

import threading
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._base import internals
from .buffers import with_ties
from .hooks import drop_new_hooks
from .model import Model
from .replacements import Replacements
from .reservations import Reservation, active, lock
from .saved import SavedContainers

_PARAMETERS, _BUFFERS, _CHILDREN = internals.MODULE_TABLES[:3]
NOT_RUN: Any = object()


class QuickBinding(Reservation):
    """After a call that has set something on a module, it refuses to run again.

    Make one only while the modules are unbound, and from `replacements` that are current.
    """

    def __init__(
        self,
        model: Model,
        replacements: Replacements,
        weights: Sequence[Tensor],
        buffers: Mapping[str, Tensor],
        train: bool,
    ) -> None:
        self.model, self.modules, self.originals = model, replacements.modules, list(replacements.originals)
        self._dicts: list[dict[str, Any]] = [attributes | {"training": train} for attributes in replacements.dicts]
        self._watched = [*self.originals, *self._dicts]
        for site, original, attributes in zip(model.sites, self.originals, self._dicts):
            attributes[_PARAMETERS] = {name: None if i is None else weights[i] for name, i in site.params.items()}
            attributes[_BUFFERS], attributes[_CHILDREN] = dict(attributes[_BUFFERS]), dict(attributes[_CHILDREN])
            for table in (_PARAMETERS, _BUFFERS, _CHILDREN):
                self._watched += [original[table], attributes[table]] if original[table] else []
        for path, buffer in with_ties(model, buffers).items():
            owner, _, name = path.rpartition(".")
            self._dicts[model.positions[owner]][_BUFFERS][name] = buffer
        self._containers = [attribute.value for attribute in replacements.containers]
        self._versions = list(map(internals.dict_version, self._watched))

    def call(self, function: Any, *args: Any) -> Any:
        """`function(*args)` with the modules bound. `NOT_RUN` if they have changed, or any modules are bound."""
        unbind = map(object.__setattr__, self.modules, repeat("__dict__"), self.originals)
        release, is_reserved = map(active.remove, (self,)), False
        first_hook, containers = RemovableHandle.next_id, self._containers and SavedContainers(self._containers)
        try:
            with lock:
                if active or list(map(internals.dict_version, self._watched)) != self._versions:
                    return NOT_RUN
                self.thread, is_reserved = threading.get_ident(), True
                active.append(self)
            deque(map(object.__setattr__, self.modules, repeat("__dict__"), self._dicts), 0)
            return function(*args)
        finally:
            if is_reserved:
                _ = [*unbind, *release]  # one expression with no call, so that no Ctrl-C comes between them
                drop_new_hooks(self.modules, first_hook)
                if containers:
                    containers.restore()
