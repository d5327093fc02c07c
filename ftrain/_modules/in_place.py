"""After a loss's first pass: warns of in-place edits that a state would miss, or that a second name wouldn't see."""

import operator
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from .. import tree
from .._base import internals
from .._base.errors import listing, warn
from .._base.paths import join
from .._base.tensors import address
from .model import STOCK, Model
from .mutable_value import Buffers, MutableValue, why_not_mutable
from .replacements import Attribute


def warn_of_edited_containers(
    model: Model, containers: Sequence[Attribute], copies: Sequence[Any], held: Buffers
) -> None:
    """A list or dict stays edited. That suits a log, but not a list of hidden states, whose items are replaced."""
    edited = []
    for (k, name, container), items in zip(containers, copies):
        site = model.sites[k]
        is_held = vars(site.module).get(name) is container
        if items and is_held and not site.derives(name):
            keys = (
                items.keys() & container.keys() if isinstance(items, dict) else range(min(len(items), len(container)))
            )
            replaced = [container[key] for key in keys if container[key] is not items[key]]
            if replaced and not why_not_mutable(replaced) and not _have_graphs(replaced, items):
                edited.append(join(site.path, name))
    if edited := [path for path in edited if path not in held]:
        warn(
            f"The forward pass replaced items of {listing(edited)}. They stay in the module, so a skip, an old state "
            f"or a checkpoint won't restore them. To carry them in the state, add {edited!r} to mutable=."
        )


def warn_of_shared_memory(
    model: Model,
    originals: Sequence[dict[str, Any]],
    now: Buffers,
    given: Mapping[str, Any],
    mutable_leaves: Container[int],
) -> None:
    """A pass gets its own copy of all that a state carries, so another attribute that holds the original goes stale."""
    holders: dict[int, dict[str, bool]] = defaultdict(dict)
    moving = set()
    for site, attributes in zip(model.sites, originals):
        params, buffers = (attributes[table] for table in internals.MODULE_TABLES[:2])
        plain = {str(name): value for name, value in attributes.items() if name not in STOCK and not site.derives(name)}
        for name, value in (params | buffers | plain).items():
            path = join(site.path, name)
            if site.params.get(name) in mutable_leaves or (path in now and _was_edited(now[path], given.get(path))):
                moving.add(path)
            for key in _identities(value) if name in plain or path in moving else ():
                holders[key][path] = name in plain
    for paths in holders.values():
        if len(paths) > 1 and any(paths.values()) and (moved := sorted(moving.intersection(paths))):
            others = [path for path in paths if path != moved[0]]
            warn(
                f"{listing(others)} holds {moved[0]!r} or a view of it. The forward pass gets its own copy of "
                f"{moved[0]!r}, so an edit through one name doesn't reach the other. Use one name for it."
            )


def _have_graphs(replaced: list[Any], old_items: Any) -> bool:
    """Whether the new items look like activations that were stored in empty places."""
    had_values = any(leaf is not None for leaf in tree.leaves(old_items))
    return not had_values and any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree.leaves(replaced))


def _was_edited(now: Any, given: Any) -> bool:
    """Whether a buffer, or a mutable attribute that was `given` as a value and an object, was changed in place."""
    if isinstance(now, Tensor):
        return internals.was_written(now)
    before, held = given or (None, None)
    if before is None or why_not_mutable(held):
        return False
    after = MutableValue.of(held, "")
    is_same = after.skeleton == before.skeleton and all(map(operator.is_, after.tensors, before.tensors))
    return not is_same or any(map(internals.was_written, after.tensors))


def _identities(value: Any) -> Iterator[int]:
    """The ids of a list or dict, and the addresses of the tensors in a value. A long container is data, and skipped."""
    if isinstance(value, list | dict):
        yield id(value)
    if isinstance(value, Tensor) or (isinstance(value, list | tuple | dict) and len(value) <= 256):
        yield from filter(None, (address(leaf) for leaf in tree.leaves(value) if isinstance(leaf, Tensor)))
