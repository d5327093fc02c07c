"""Polyak targets: which leaf each one follows, and its move after that leaf's update."""

from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile
from typing import Any

from torch import Tensor

from .._base.errors import listing
from .._base.paths import Index
from .._base.tensors import to_device_async
from .._optim_core.resolved import ResolvedSpec
from .._state.packed import PackedState
from .reference import ReferenceUpdate, repacked
from .table import ScalarTable


def polyak_sources(
    resolved: ResolvedSpec, index: Index, leaves: Sequence[Tensor], members: Mapping[str, Sequence[int]]
) -> dict[int, int]:
    """The id of the leaf that each target leaf follows."""
    sources: dict[int, int] = {}
    for name, partition in resolved.kept.items():
        if source := partition.polyak_source:
            sources |= _pair(name, members[name], source, members[source], index, leaves)
    for name in resolved.trained:
        if both := [index.paths[i] for i in members[name] if i in sources]:
            raise ValueError(f"{listing(both)}: both a Polyak target and trained by {name!r}. Narrow the selectors.")
    return sources


def move_targets(
    packed: PackedState, targets: Collection[str], sources: Mapping[int, int], tables: Mapping[Any, ScalarTable]
) -> PackedState:
    """Run each target partition's rule, which gets the new weights of its sources in place of gradients."""
    weights, flat_buffers = packed.weights(), dict(packed.flat_buffers)
    for name in targets:
        for group in (group for group in flat_buffers if name in group.partitions):
            update = ReferenceUpdate(
                group, [to_device_async(weights[sources[i]], group.device) for i in group.leaf_ids]
            )
            flat_buffers[group] = repacked(update.prepare(flat_buffers[group], tables[group, (name,)])())
    return packed.replace(flat_buffers=flat_buffers)


def _pair(
    name: str, targets: Sequence[int], source: str, online: Sequence[int], index: Index, leaves: Sequence[Tensor]
) -> dict[int, int]:
    """Match target leaves to source leaves by their paths below each side's common root, or failing that, in order."""

    def below_root(leaf_ids: Sequence[int]) -> dict[tuple[str, ...], int]:
        paths = [tuple(index.paths[i].split(".")) for i in leaf_ids]
        depth = len(list(takewhile(lambda keys: len(set(keys)) == 1, zip(*paths))))
        return {path[depth:]: i for path, i in zip(paths, leaf_ids)}

    left, right = below_root(targets), below_root(online)
    pairs = [(path, path) for path in left] if left.keys() == right.keys() else list(zip(left, right))
    if len(left) != len(right) or any(
        a[-1:] != b[-1:] or leaves[left[a]].shape != leaves[right[b]].shape for a, b in pairs
    ):
        raise ValueError(
            f"The Polyak target {name!r} has {listing(index.paths[i] for i in targets)}, which don't pair up with the "
            f"trained leaves of {source!r}, {listing(index.paths[i] for i in online)}. They need the same names and "
            "shapes: make the target a copy.deepcopy, and freeze in both what is frozen in one."
        )
    return {left[a]: right[b] for a, b in pairs}
