"""Dotted paths for the leaves of a pytree, where a tied leaf has several."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import optree

from .. import tree
from . import internals
from .errors import listing


def join(*parts: str) -> str:
    return ".".join(part for part in parts if part)


def dotted_paths(treespec: optree.PyTreeSpec) -> list[str]:
    """One path for each leaf: its keys, fields and indices, joined by dots."""
    return [join(*(str(getattr(key, "field", key.entry)) for key in accessor)) for accessor in treespec.accessors()]


def by_path(pytree: Any, *, none_is_leaf: bool = False) -> dict[str, Any]:
    leaves, treespec = tree.flatten(pytree, none_is_leaf=none_is_leaf)
    return dict(zip(dotted_paths(treespec), leaves))


def mismatch(what: str, expected: Sequence[str], got: Sequence[str]) -> ValueError:
    """The error for a tree whose paths are `got` and should be `expected`."""
    wanted, present = set(expected), set(got)
    missing = [path for path in expected if path not in present]
    extra = [path for path in got if path not in wanted]
    faults = [f"{label} {listing(paths)}" for label, paths in (("missing", missing), ("unexpected", extra)) if paths]
    cause = "; ".join(faults) or "the same paths in other containers (a list for a tuple, say)"
    return ValueError(f"The structure of {what} does not fit: {cause}. Give it the structure that the state has.")


@dataclass(frozen=True)
class Index:
    """Numbers the distinct leaves of a tree of parameters."""

    treespec: optree.PyTreeSpec
    positions: tuple[int, ...]
    """For each place in the tree, the number of the leaf that stands there."""
    names: tuple[tuple[str, ...], ...]
    """For each leaf, every path that leads to it."""

    def __post_init__(self) -> None:
        counts = Counter(name for names in self.names for name in names)
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise ValueError(f"Two leaves have the path {listing(repeated)}. Rename a key so that paths are unique.")

    @cached_property
    def paths(self) -> tuple[str, ...]:
        """Each leaf's first name."""
        return tuple(names[0] for names in self.names)

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        return self.treespec.unflatten([leaves[i] for i in self.positions])

    def places(self, pytree: Any, what: str) -> list[Any]:
        """What `pytree` holds at each of `positions`."""
        try:
            return self.treespec.flatten_up_to(pytree)
        except ValueError:
            raise mismatch(what, dotted_paths(self.treespec), list(by_path(pytree, none_is_leaf=True))) from None

    def flatten(self, pytree: Any, what: str, untie: Callable[[int, list[Any]], Any]) -> list[Any]:
        """One value for each leaf. `untie(number, values)` makes one of those that stand for a tied leaf."""
        values = self.places(pytree, what)
        if len(values) == len(self.names):
            return values
        found: list[list[Any]] = [[] for _ in self.names]
        for i, value in zip(self.positions, values):
            found[i].append(value)
        return [several[0] if len(several) == 1 else untie(i, several) for i, several in enumerate(found)]


def register_node(
    cls: type, flatten: Callable[[Any], tuple[dict[str, Any], Any]], unflatten: Callable[[dict[str, Any], Any], Any]
) -> None:
    """Make `cls` a pytree for torch and for optree.

    `flatten(node)` gives its children by name and its static part, and `unflatten(children, static)` undoes that.
    """

    def with_entries(node: Any) -> tuple[tuple[Any, ...], Any, tuple[str, ...]]:
        children, static = flatten(node)
        return tuple(children.values()), (tuple(children), static), tuple(children)

    def rebuild(context: Any, children: Any) -> Any:
        return unflatten(dict(zip(context[0], children)), context[1])

    tree.register_node(cls, with_entries, rebuild, path_entry_type=optree.GetAttrEntry)
    internals.register_pytree(cls, flatten, unflatten)


@dataclass(frozen=True)
class Plain:
    """A Python value in a state. It is no leaf, so that every leaf of a state is a tensor."""

    value: Any


register_node(Plain, lambda plain: ({}, plain.value), lambda _, value: Plain(value))
