"""Selectors: the ways to say which leaves are meant."""

import fnmatch
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from . import tree
from ._messages import describe, listing
from ._paths import Index, by_path, dotted_paths

Selector: TypeAlias = Any
"""A glob, a list of globs, a predicate `(path, leaf) -> bool`, a pytree of bools, or `...` for the rest."""


def check_selector(selector: Selector, where: str) -> None:
    if selector is ... or callable(selector) or _globs(selector) is not None:
        return
    for flag in tree.leaves(selector) or [selector]:
        if not isinstance(flag, bool | np.bool_):
            raise TypeError(
                f"The selector of {where} holds {describe(flag)}. A selector is a glob such as 'encoder.*', a list of "
                "globs, a function (path, leaf) -> bool, a pytree of bools, or `...`."
            )


def select(selector: Selector, index: Index, leaves: Sequence[Tensor], where: str) -> set[int]:
    """The numbers of the leaves that a selector takes. A tied leaf is taken if any of its names is."""
    if selector is ...:
        return set(range(len(leaves)))
    if callable(selector):
        return {i for i, names in enumerate(index.names) if any(selector(name, leaves[i]) for name in names)}
    if (globs := _globs(selector)) is not None:
        patterns = [re.compile(fnmatch.translate(glob)) for glob in globs]
        return {
            i
            for i, names in enumerate(index.names)
            if any(name in globs or any(pattern.match(name) for pattern in patterns) for name in names)
        }
    flags, prefix = tree.flatten(selector)
    try:
        subtrees = prefix.flatten_up_to(index.unflatten(range(len(leaves))))
    except ValueError:
        raise ValueError(
            f"The selector of {where} is not a prefix of the parameters' tree: it has {listing(by_path(selector))}, "
            f"and they have {listing(dotted_paths(index.treespec))}. Give a bool for every branch, or use a glob."
        ) from None
    return {i for flag, subtree in zip(flags, subtrees) if flag for i in tree.leaves(subtree)}


def select_some(selector: Selector, index: Index, leaves: Sequence[Tensor], where: str) -> set[int]:
    """`select`, where globs that take nothing are a mistake."""
    chosen = select(selector, index, leaves, where)
    if not chosen and _globs(selector):
        raise ValueError(f"{where}={selector!r} takes none of {listing(index.paths)}. Correct the glob.")
    return chosen


def _globs(selector: Selector) -> list[str] | None:
    if isinstance(selector, str):
        return [selector]
    if isinstance(selector, list | tuple | set | frozenset) and all(isinstance(glob, str) for glob in selector):
        return list(selector)
    return None
