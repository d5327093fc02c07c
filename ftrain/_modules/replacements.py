"""A replacement `__dict__` for each module of a model, built once and reused while the modules stay the same.

Swapping a module's whole `__dict__` binds a state's tensors to it, and undoes whatever a forward pass sets on it.
Each dict has a version number, so a few calls into C tell whether any module was changed.
"""

import copy
import itertools
import operator
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Sequence
from itertools import compress, repeat
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._base import internals
from .._base.paths import join
from .model import Site
from .watched_name import plain_names

_MOST_ITEMS = 256
"""A longer list or dict is data, such as a vocabulary, and isn't worth a copy at every step."""

_PARAMETERS, _BUFFERS, _CHILDREN = internals.MODULE_TABLES[:3]
_DICTS_PER_MODULE = 4
_parameter_facts = operator.attrgetter("shape", "device", "requires_grad")


class Attribute(NamedTuple):
    """A plain attribute of the module at `position` among a model's sites."""

    position: int
    name: str
    value: Any


class Replacements:
    """Outside a binding, a replacement holds None for every parameter and buffer, so that it keeps no state alive."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self.sites, self.modules = sites, [site.module for site in sites]
        self.originals: list[dict[str, Any]] = [{}] * len(sites)
        self.dicts: list[dict[str, Any]] = [{}] * len(sites)
        self.checked_devices: object = None
        """The state's devices when the modules last passed `Model.check_unchanged`."""
        self.is_change_seen = False
        self._attributes: list[list[Attribute]] = [[]] * len(sites)
        self._clean: list[Any] = [None] * len(sites)
        """For each replacement, a copy of it and of its tables' items as they were built."""
        self._rebuild(range(len(sites)))

    def is_current(self) -> bool:
        """Whether the modules and their parameters are as they were at the last `refresh`."""
        return (
            all(map(operator.is_, map(vars, self.modules), self.originals))
            and _versions(self._original_tables) == self._versions
            and list(map(_parameter_facts, self.parameters.values())) == self._facts
        )

    def refresh(self) -> None:
        """Rebuild the replacements of the modules that the user has changed."""
        now = _versions(_tables(map(vars, self.modules)))
        self._rebuild(_changed_positions(self._versions, now))

    def versions(self) -> list[int]:
        """Of the replacements and their tables, for `changed_since`."""
        return _versions(self._tables)

    def changed_since(self, versions: list[int]) -> set[int]:
        """The positions of the modules on which something has been set or deleted."""
        now = self.versions()
        return set() if now == versions else _changed_positions(versions, now)

    def set_parameters(self, weights: Sequence[Tensor] | None) -> None:
        values = repeat(None) if weights is None else map(weights.__getitem__, self.leaf_ids)
        self.fill_parameters(values)

    def fill_parameters(self, values: Iterable[Tensor | None]) -> None:
        """`values` has one item for each place of a parameter, in the order of `leaf_ids`."""
        deque(map(operator.setitem, self._parameter_tables, self._parameter_names, values), 0)

    def held_parameters(self) -> list[Any]:
        return list(map(dict.get, self._parameter_tables, self._parameter_names))

    def swap(self, dicts: Sequence[dict[str, Any]]) -> None:
        deque(map(object.__setattr__, self.modules, repeat("__dict__"), dicts), 0)

    def reset(self, positions: Collection[int]) -> None:
        """Undo what a forward pass did to the replacements at `positions`. Their tables stay the same objects."""
        for k in positions:
            attributes, (clean, tables) = self.dicts[k], self._clean[k]
            attributes.clear()
            attributes.update(clean)
            for name, items in tables.items():
                clean[name].clear()
                clean[name].update(items)

    def _rebuild(self, positions: Collection[int]) -> None:
        for k in positions:
            self.originals[k] = original = vars(self.modules[k])
            self.dicts[k], self._attributes[k] = _replacement(self.sites[k], original), _attributes(k, original)
            tables = {name: copy.copy(self.dicts[k][name]) for name in internals.MODULE_TABLES}
            self._clean[k] = dict(self.dicts[k]), tables
        self._original_tables, self._tables = _tables(self.originals), _tables(self.dicts)
        self._versions = _versions(self._original_tables)

        slots = [(k, name, i) for k, site in enumerate(self.sites) for name, i in site.params.items() if i is not None]
        self._parameter_tables = [self.dicts[k][_PARAMETERS] for k, _, _ in slots]
        self._parameter_names, self.leaf_ids = [name for _, name, _ in slots], [i for _, _, i in slots]
        self.parameters: dict[int, nn.Parameter] = {i: self.originals[k][_PARAMETERS][name] for k, name, i in slots}
        """The modules' own parameters, by leaf id."""
        self._facts = list(map(_parameter_facts, self.parameters.values()))
        self.parameter_ids = set(map(id, self.parameters.values()))
        self.is_change_seen = False
        self.quiet_calls: dict[Hashable, int] = {}
        """For `step.apply`: how many times in a row each function has run on these modules and changed nothing."""

        buffers = [(k, name) for k, original in enumerate(self.originals) for name in original[_BUFFERS]]
        self.buffer_slots = {join(self.sites[k].path, name): (self.dicts[k][_BUFFERS], name) for k, name in buffers}
        self.new_buffers = [(self.sites[k], name) for k, name in buffers if name not in self.sites[k].buffer_names]
        """The buffers that were registered after `init`."""
        attributes = list(itertools.chain.from_iterable(self._attributes))
        self.tensors = [attribute for attribute in attributes if type(attribute.value) is Tensor]
        self.containers = [attribute for attribute in attributes if type(attribute.value) is not Tensor]
        self._container_values = [attribute.value for attribute in self.containers]
        self._copy_methods = [value.copy for value in self._container_values]

    def copy_containers(self) -> list[Any]:
        """A copy of each of `containers`, or None for one that is too long."""
        values = self._container_values
        if values and max(map(len, values)) > _MOST_ITEMS:
            return [value.copy() if len(value) <= _MOST_ITEMS else None for value in values]
        return list(map(operator.call, self._copy_methods))


def _replacement(site: Site, original: dict[str, Any]) -> dict[str, Any]:
    attributes = plain_names(original)
    attributes |= {table: copy.copy(original[table]) for table in internals.MODULE_TABLES}
    for table in (_PARAMETERS, _BUFFERS):
        attributes[table].update(dict.fromkeys(attributes[table]))
    return attributes | {"training": site.training} if "training" in attributes else attributes


def _attributes(position: int, original: dict[str, Any]) -> list[Attribute]:
    """The plain tensors, lists and dicts, which a forward pass could change without setting an attribute."""
    return [
        Attribute(position, str(name), value)
        for name, value in original.items()
        if type(value) in (Tensor, list, dict) and name not in internals.MODULE_TABLES
    ]


def _tables(dicts: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return [table for d in dicts for table in (d, d[_PARAMETERS], d[_BUFFERS], d[_CHILDREN])]


def _versions(tables: list[dict[str, Any]]) -> list[int]:
    return list(map(internals.dict_version, tables))


def _changed_positions(before: list[int], after: list[int]) -> set[int]:
    return {k // _DICTS_PER_MODULE for k in compress(itertools.count(), map(operator.ne, before, after))}
