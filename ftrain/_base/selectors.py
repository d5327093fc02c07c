"""Selectors, which choose leaves of the parameter tree by glob, predicate or mask."""

import difflib
import fnmatch
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch import Tensor, nn

from .. import tree
from .errors import describe, listing, warn
from .numbers import is_flag
from .paths import Index, by_path, dotted_paths

Selector: TypeAlias = Any
"""A glob, a list of globs, a predicate `(path, leaf) -> bool`, a pytree of bools, or `...` for the rest."""


def check_selector(selector: Selector, where: str) -> None:
    if isinstance(selector, type):
        raise TypeError(
            f"The selector of {where} is the class {selector.__name__}, but selectors go by path. Use a glob, such as "
            "'*norm*', or a function (path, leaf) -> bool."
        )
    is_predicate = callable(selector) and not isinstance(selector, nn.Module)
    if is_predicate and not _accepts_path_and_leaf(selector):
        raise TypeError(f"The selector of {where} is a function, so it must take two arguments: (path, leaf) -> bool.")
    if selector is ... or is_predicate or as_globs(selector) is not None:
        return
    for flag in tree.leaves(selector) or [selector]:
        if not is_flag(flag):
            raise TypeError(
                f"The selector of {where} holds {describe(flag)}. A selector is a glob such as 'encoder.*', a list of "
                "globs, a function (path, leaf) -> bool, a pytree of bools, or `...`."
            )


def select(selector: Selector, index: Index, leaves: Sequence[Tensor], where: str) -> set[int]:
    """The ids of the leaves that `selector` matches. A tied leaf matches if any of its paths does."""
    if selector is ...:
        return set(range(len(leaves)))
    if callable(selector):
        return {i for i, names in enumerate(index.names) if any(selector(name, leaves[i]) for name in names)}
    if (globs := as_globs(selector)) is not None:
        matches = {glob: _match(glob, index) for glob in globs}
        chosen = set[int]().union(*matches.values())
        if chosen and (unmatched := [glob for glob in globs if not matches[glob]]):
            warn(
                f"In the selector of {where}, {listing(unmatched)} takes none of {listing(index.paths)}."
                f"{suggestion(unmatched, index)} Correct the glob, or take it off the list."
            )
        return chosen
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
    """Like `select`, but raise a ValueError if the selector consists of globs and matches no leaf."""
    chosen = select(selector, index, leaves, where)
    if not chosen and as_globs(selector):
        hint = suggestion(selector, index) or " Correct the glob."
        raise ValueError(f"{where}={selector!r} takes none of {listing(index.paths)}.{hint}")
    return chosen


def suggestion(selector: Selector, index: Index) -> str:
    """A "did you mean" hint for a glob that is misspelt or matches only part of a path. Empty if there is none."""
    for glob in as_globs(selector) or ():
        for guess in (f"{glob}.*", f"*.{glob}", f"*.{glob}.*"):
            if _match(guess, index):
                return f" A glob matches a whole path: did you mean {guess!r}?"
        branches = {f"{path[: dot.end()]}*" for path in index.paths for dot in re.finditer(r"\.", path)}
        if close := difflib.get_close_matches(glob, [*index.paths, *sorted(branches)], n=1, cutoff=0.8):
            return f" Did you mean {close[0]!r}?"
    return ""


def _match(glob: str, index: Index) -> set[int]:
    pattern = re.compile(fnmatch.translate(glob))
    return {i for i, names in enumerate(index.names) if glob in names or any(map(pattern.match, names))}


def _accepts_path_and_leaf(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind("path", "leaf")
    except TypeError:
        return False
    except ValueError:  # a built-in with no inspectable signature
        pass
    return True


def as_globs(selector: Selector) -> list[str] | None:
    if isinstance(selector, str):
        return [selector]
    if isinstance(selector, Sequence | set | frozenset) and all(isinstance(glob, str) for glob in selector):
        return list(selector)
    return None
