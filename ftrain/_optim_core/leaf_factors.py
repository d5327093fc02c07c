"""What a spec says of single leaves, resolved once: which decay, at what rate, and whose target each is."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from torch import Tensor

from .._base.errors import listing
from .._base.paths import Index
from .._base.selectors import select_some
from .resolved import Partition, ResolvedSpec
from .stage import EXEMPTIONS


@dataclass(frozen=True)
class LeafFactors:
    factors: Mapping[str, Sequence[Mapping[str, Sequence[float]]]]
    """By partition, rule and hyperparameter: a factor for every leaf, by number."""
    sources: Mapping[int, int]
    """The leaf that each Polyak target follows."""


def resolve_leaf_factors(
    resolved: ResolvedSpec, index: Index, leaves: Sequence[Tensor], members: Mapping[str, Sequence[int]]
) -> LeafFactors:
    factors = {name: _factors(partition, index, leaves, members[name]) for name, partition in resolved.kept.items()}
    sources: dict[int, int] = {}
    for name, partition in resolved.kept.items():
        if partition.polyak_source:
            sources |= _pair(
                name, members[name], partition.polyak_source, members[partition.polyak_source], index, leaves
            )
    for name in resolved.trained:
        if both := [index.paths[i] for i in members[name] if i in sources]:
            raise ValueError(f"{listing(both)}: both a Polyak target and trained by {name!r}. Narrow the selectors.")
    return LeafFactors(factors, sources)


def _factors(
    partition: Partition, index: Index, leaves: Sequence[Tensor], members: Sequence[int]
) -> list[dict[str, list[float]]]:
    found = []
    for _, rule in partition.prefixed:
        own = {}
        for field, name in EXEMPTIONS.items():
            if (selector := getattr(rule, field, None)) is not None:
                spared = select_some(selector, index, leaves, field)
                own[name] = [float(i not in spared) for i in range(len(leaves))]
        if partition.rates and rule is partition.optimizer:
            tables = [rates(index, leaves, members) for rates in partition.rates]
            own["lr"] = [math.prod(table.get(i, 1.0) for table in tables) for i in range(len(leaves))]
        found.append(own)
    return found


def _pair(
    name: str, targets: Sequence[int], source: str, online: Sequence[int], index: Index, leaves: Sequence[Tensor]
) -> dict[int, int]:
    """By the paths below each side's common root if those agree, and else in order."""

    def below_root(numbers: Sequence[int]) -> dict[tuple[str, ...], int]:
        paths = [tuple(index.paths[i].split(".")) for i in numbers]
        depth = len(list(takewhile(lambda keys: len(set(keys)) == 1, zip(*paths))))
        return {path[depth:]: i for path, i in zip(paths, numbers)}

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
