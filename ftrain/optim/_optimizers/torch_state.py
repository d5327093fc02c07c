"""The state of a `torch.optim.Optimizer`, taken out as a pytree of tensors and put into a new instance."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import tree
from ..._base.errors import describe
from ..._base.paths import Plain, join
from ..._base.tensors import address

EXTRA = "optimizer"
"""The slot for what is not kept by parameter: the entries of its groups, and the attributes, that its steps changed."""

_SCALARS = (int, float, complex, str, type(None), np.generic, torch.dtype, torch.device, torch.Size)
_OWN = {"state", "param_groups", "defaults"}
_CLASS = "__class__"
"""In the dict that stands for a helper object, such as a projector: the key of its class's name."""


class Capture:
    """An optimizer that has just been built on `params`, with the optimizers inside it, as wrappers have them."""

    def __init__(self, optimizer: torch.optim.Optimizer, params: Mapping[str, Tensor]) -> None:
        self.name, self.params = type(optimizer).__name__, params
        self.paths = {id(param): path for path, param in params.items()}
        self.package = type(optimizer).__module__.partition(".")[0]
        self.addresses = {address(param) for param in params.values()} - {0}
        self.optimizers = dict(_nested("", optimizer, set()))
        self.carried: set[str] = set()
        self.built = {where: self._plain(table, key) for where, (table, key) in self._places().items()}

    def restore(self, slots: Mapping[str, Any]) -> None:
        """Give it a copy of what `take` gave."""
        slots = self._thawed(dict(slots))
        for optimizer in self.optimizers.values():
            optimizer.state.clear()
        for slot, values in slots.items():
            if slot != EXTRA:
                owner, _, key = slot.rpartition("/")
                for path, value in values.items():
                    self.optimizers[owner].state[self.params[path]][key] = value
        tables = dict(self._tables())
        for where, value in slots.get(EXTRA, {}).items():
            table, _, key = where.rpartition("/")
            tables[table][key] = value
        self.carried = set(slots.get(EXTRA, ()))

    def take(self) -> dict[str, Any]:
        """Everything that a new instance would lack, by slot and path."""
        slots: dict[str, Any] = {}
        for owner, optimizer in self.optimizers.items():
            for param, entries in optimizer.state.items():
                for key, value in entries.items() if id(param) in self.paths else ():
                    slot = f"{owner}/{key}".removeprefix("/")
                    slots.setdefault(slot, {})[self.paths[id(param)]] = self._frozen(value, slot)
        for where, (table, key) in self._places().items():
            now = self._plain(table, key)
            has_tensors = bool(tree.leaves(now))
            if where in self.carried or has_tensors or now != self.built.get(where, Plain(...)):
                slots.setdefault(EXTRA, {})[where] = now
        return slots

    def keep_differences(self, other: "Capture") -> None:
        """Carry what the constructor made of the weights, which shows beside an instance built on other weights."""
        plain = {where: value for where, value in self.built.items() if not tree.leaves(value)}
        self.carried |= {where for where, value in plain.items() if value != other.built.get(where)}

    def _tables(self) -> Iterator[tuple[str, dict[Any, Any]]]:
        for owner, optimizer in self.optimizers.items():
            yield join(owner, "attributes"), vars(optimizer)
            yield join(owner, "state"), optimizer.state
            for k, group in enumerate(optimizer.param_groups):
                yield join(owner, f"param_groups.{k}"), group

    def _places(self) -> dict[str, tuple[dict[Any, Any], str]]:
        """Where it may keep values, beside its state for each parameter."""
        return {
            f"{name}/{key}": (table, key)
            for name, table in self._tables()
            for key, value in table.items()
            if id(key) not in self.paths and key not in _OWN and not self._is_structure(value)
        }

    def _is_structure(self, value: Any) -> bool:
        """Whether the constructor makes it again: functions, hooks, optimizers, the parameters and views of them."""
        if isinstance(value, Tensor):
            return id(value) in self.paths or address(value) in self.addresses
        if isinstance(value, set):
            return all(id(item) in self.paths or item in self.paths for item in value)
        if isinstance(value, dict | list | tuple) and value:
            return all(map(self._is_structure, value.values() if isinstance(value, dict) else value))
        return callable(value) or isinstance(value, torch.optim.Optimizer)

    def _plain(self, table: Mapping[str, Any], key: str) -> Any:
        return self._frozen(table[key], key)

    def _frozen(self, value: Any, where: Any, outer: tuple[int, ...] = ()) -> Any:
        """`outer` are the ids of the helper objects that hold it."""

        def freeze(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and id(leaf) not in self.paths:
                return leaf.detach()
            if isinstance(leaf, _SCALARS):
                return Plain(leaf)
            name = f"{type(leaf).__module__}:{type(leaf).__qualname__}"
            if self._helper_class(name) is not type(leaf) or id(leaf) in outer:
                raise self._unkeepable(where, describe(leaf))
            return {_CLASS: Plain(name), **self._frozen(vars(leaf), where, (*outer, id(leaf)))}

        keys = (key for path in tree.paths(value, is_leaf=_is_bare) for key in path)
        if not isinstance(where, str) or any(map(self._names_parameter, keys)):
            raise self._unkeepable(where, "a table by parameter")
        return tree.map(freeze, value, is_leaf=lambda node: node is None)

    def _names_parameter(self, key: Any) -> bool:
        """The next instance has other parameters, with other ids and addresses."""
        return isinstance(key, Tensor) or (isinstance(key, int) and (key in self.paths or key in self.addresses))

    def _thawed(self, value: Any) -> Any:
        def thaw(leaf: Any) -> Any:
            if not isinstance(leaf, dict):
                return leaf.value if isinstance(leaf, Plain) else leaf.clone()
            attributes = dict(leaf)
            name = attributes.pop(_CLASS).value
            if (cls := self._helper_class(name)) is None:
                raise TypeError(f"The state holds a {name}, which is not a helper class of {self.name}'s package.")
            helper: Any = object.__new__(cls)
            vars(helper).update(self._thawed(attributes))
            return helper

        return tree.map(thaw, value, is_leaf=lambda n: isinstance(n, Plain) or (isinstance(n, dict) and _CLASS in n))

    def _helper_class(self, name: str) -> type | None:
        """A plain class of the optimizer's own package. A state may come from a file, so it can name no other."""
        module, _, qualified = name.partition(":")
        cls = reduce(lambda owner, part: getattr(owner, part, None), qualified.split("."), sys.modules.get(module))
        if not isinstance(cls, type) or cls.__module__.partition(".")[0] != self.package:
            return None
        has_only_dict = cls.__new__ is object.__new__ and not hasattr(cls, "__slots__")
        return cls if has_only_dict and not issubclass(cls, torch.optim.Optimizer) else None

    def _unkeepable(self, where: Any, what: str) -> TypeError:
        return TypeError(
            f"from_torch can't keep {self.name}'s {where!r} from step to step: it holds {what}. An optimizer may keep "
            "tensors, numbers, strings, and lists, dicts and its package's plain objects that hold them, in "
            "`self.state[param]`, its groups or its attributes."
        )


def _nested(name: str, optimizer: torch.optim.Optimizer, seen: set[int]) -> Iterator[tuple[str, torch.optim.Optimizer]]:
    seen.add(id(optimizer))
    yield name, optimizer
    for key, value in vars(optimizer).items():
        items = (
            enumerate(value)
            if isinstance(value, list | tuple | deque)
            else value.items()
            if isinstance(value, dict)
            else [("", value)]
        )
        for k, item in items:
            if isinstance(item, torch.optim.Optimizer) and id(item) not in seen:
                yield from _nested("_".join(filter(None, (name, key, str(k)))), item, seen)


def _is_bare(node: Any) -> bool:
    """None or an empty container, which would have no path."""
    return node is None or (isinstance(node, dict | list | tuple | deque) and not node)
