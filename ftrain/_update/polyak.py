"""Polyak targets: which leaf each one follows, and its move after that leaf's update."""

import operator
from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile
from typing import Any

from torch import Tensor

from .._base.errors import listing
from .._base.paths import Index
from .._base.selectors import as_globs, select, select_some
from .._base.tensors import to_device_async
from .._optim_core.resolved import Partition, ResolvedSpec
from .._state.packed import PackedState
from .._state.slots import HALF
from .plan import UpdatePlan
from .reference import repacked
from .table import ScalarTable

_kind = operator.attrgetter("dtype", "device")


def polyak_sources(
    resolved: ResolvedSpec, index: Index, leaves: Sequence[Tensor], members: Mapping[str, Sequence[int]]
) -> dict[int, int]:
    """The id of the leaf that each target leaf follows."""
    sources: dict[int, int] = {}
    for partition in resolved.kept.values():
        if partition.polyak_source:
            sources |= _sources_of(partition, resolved, index, leaves, members)
    for name in resolved.trained:
        if both := [index.paths[i] for i in members[name] if i in sources]:
            raise ValueError(f"{listing(both)}: both a Polyak target and trained by {name!r}. Narrow the selectors.")
    return sources


def move_targets(packed: PackedState, plan: UpdatePlan, tables: Mapping[Any, ScalarTable]) -> PackedState:
    """Run each target partition's rule, which gets the new weights of its sources in place of gradients."""
    weights, flat_buffers = packed.weights(), dict(packed.flat_buffers)
    for name in plan.targets:
        for group in (group for group in flat_buffers if name in group.partitions):
            sources = [weights[plan.polyak_sources[i]] for i in group.leaf_ids]
            if set(map(_kind, sources)) != {(group.dtype, group.device)} and not group.is_complex:
                sources = [to_device_async(source, group.device).to(group.dtype) for source in sources]
            update = (plan.packed_backend.for_targets if plan.packed_backend else plan.backend)(group, sources)
            moved = update.prepare(flat_buffers[group], tables[group, (name,)])()
            flat_buffers[group] = moved if HALF in moved else repacked(moved)
    return packed.replace(flat_buffers=flat_buffers)


def _sources_of(
    target: Partition,
    resolved: ResolvedSpec,
    index: Index,
    leaves: Sequence[Tensor],
    members: Mapping[str, Sequence[int]],
) -> dict[int, int]:
    """Pair the targets with the source's trained leaves, or failing that, with its frozen leaves too."""
    source, targets = target.polyak_source, members[target.name]
    is_named = isinstance(source, str) and source in resolved.trained
    selector = resolved.trained[source].selector if is_named else source
    chosen = select_some(selector, index, leaves, "polyak's source") - set(targets)
    if selector is ...:
        others = [each.selector for each in resolved.partitions if each.selector is not ...]
        chosen = chosen.difference(*(select(other, index, leaves, "a partition") for other in others))
    trained = set(members[source]) if is_named else chosen & {i for name in resolved.trained for i in members[name]}
    if not trained:
        raise ValueError(f"The source of the Polyak target {target.name!r}, {source!r}, takes no trained leaf.")
    for online in (sorted(trained), sorted(i for i in chosen | trained if leaves[i].is_floating_point())):
        in_order = (
            _in_listed_order(targets, target.selector, index, leaves),
            _in_listed_order(online, selector, index, leaves),
        )
        if pairs := _pair(*(in_order if not is_named else (targets, online)), index, leaves):
            return pairs
    raise ValueError(
        f"The Polyak target {target.name!r} has {listing(index.paths[i] for i in targets)}, which don't pair up with "
        f"the leaves of {source!r}, {listing(index.paths[i] for i in online)}. They need the same names and shapes: "
        "make the target a copy.deepcopy, or give polyak a selector for the part that the target follows."
    )


def _in_listed_order(leaf_ids: Sequence[int], selector: Any, index: Index, leaves: Sequence[Tensor]) -> list[int]:
    """Where the selector is a list of globs, the leaves of each glob in turn."""
    taken = [select(glob, index, leaves, "a partition") for glob in as_globs(selector) or ()]
    return sorted(leaf_ids, key=lambda i: next((k for k, each in enumerate(taken) if i in each), len(taken)))


def check_counts(resolved: ResolvedSpec, name: str, losses: Collection[Any]) -> None:
    """`losses` has, for each leaf of the target `name`, the keys of the losses that move it."""
    if len(set(losses) - {()}) > 1 and callable(resolved.kept[name].rules[0]._hyperparameters["tau"].value):
        raise ValueError(
            f"The Polyak target {name!r} follows weights that different losses train, so the count that its schedule "
            "for tau gets would advance with each of them. Give each source a target partition of its own."
        )


def _pair(targets: Sequence[int], online: Sequence[int], index: Index, leaves: Sequence[Tensor]) -> dict[int, int]:
    """Match leaves by their paths below each side's common root, or failing that, in order. Empty if they don't fit."""

    def below_root(leaf_ids: Sequence[int]) -> dict[tuple[str, ...], int]:
        paths = [tuple(index.paths[i].split(".")) for i in leaf_ids]
        depth = len(list(takewhile(lambda keys: len(set(keys)) == 1, zip(*paths))))
        return {path[depth:]: i for path, i in zip(paths, leaf_ids)}

    left, right = below_root(targets), below_root(online)
    roots = sorted({path[0] for path in right if path and not path[0].isdigit()}, key=len, reverse=True)
    named = {path: (*[root for root in roots if path and root in path[0]][:1], *path[1:]) for path in left}
    by_name = {path: path for path in left} if left.keys() == right.keys() else named  # "q_target" follows "q"
    pairs = list(by_name.items() if set(by_name.values()) == right.keys() else zip(left, right))
    fit = all(a[-1:] == b[-1:] and leaves[left[a]].shape == leaves[right[b]].shape for a, b in pairs)
    return {left[a]: right[b] for a, b in pairs} if fit and len(left) == len(right) else {}
