"""The state of a `torch.optim.Optimizer`, taken out as a pytree of tensors and put into a new instance."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import tree
from .._messages import describe
from .._paths import join, register_node

EXTRA = "optimizer"
"""The slot for what is not kept by parameter: the entries of its groups, and the attributes, that its steps changed."""

_SCALARS = (int, float, complex, str, type(None), np.generic, torch.dtype, torch.device)
_OWN = {"state", "param_groups", "defaults"}


@dataclass(frozen=True)
class Plain:
    """A Python value in a state. It is no leaf, so that every leaf of a state is a tensor."""

    value: Any


register_node(Plain, lambda plain: ({}, plain.value), lambda _, value: Plain(value))


class Capture:
    """An optimizer that has just been built on `params`, with the optimizers inside it, as wrappers have them."""

    def __init__(self, optimizer: torch.optim.Optimizer, params: Mapping[str, Tensor]) -> None:
        self.name, self.params = type(optimizer).__name__, params
        self.paths = {id(param): path for path, param in params.items()}
        self.optimizers = dict(_nested("", optimizer, set()))
        self.carried: set[str] = set()
        self.built = {where: self._plain(table, key) for where, (table, key) in self._places().items()}

    def restore(self, slots: Mapping[str, Any]) -> None:
        """Give it a copy of what `take` gave."""
        slots = tree.map(_thawed, dict(slots), is_leaf=lambda node: isinstance(node, Plain))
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
        """Whether the constructor makes it again: functions, hooks, optimizers, lists of the parameters."""
        if isinstance(value, dict | list | tuple) and value:
            return all(map(self._is_structure, value.values() if isinstance(value, dict) else value))
        return callable(value) or isinstance(value, torch.optim.Optimizer) or id(value) in self.paths

    def _plain(self, table: Mapping[str, Any], key: str) -> Any:
        return self._frozen(table[key], key)

    def _frozen(self, value: Any, where: Any) -> Any:
        def freeze(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and id(leaf) not in self.paths:
                return leaf.detach()
            if isinstance(leaf, _SCALARS):
                return Plain(leaf)
            raise self._unkeepable(where, describe(leaf))

        if not isinstance(where, str) or any(isinstance(key, Tensor) for path in tree.paths(value) for key in path):
            raise self._unkeepable(where, "a table by parameter")
        return tree.map(freeze, value, is_leaf=lambda node: node is None)

    def _unkeepable(self, where: Any, what: str) -> TypeError:
        return TypeError(
            f"from_torch can't keep {self.name}'s {where!r} from step to step: it holds {what}. An optimizer may keep "
            "tensors, numbers, strings, and lists and dicts of them, in `self.state[param]`, its groups or its "
            "attributes."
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


def _thawed(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, Plain) else leaf.clone()
