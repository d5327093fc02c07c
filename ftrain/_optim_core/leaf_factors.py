"""The factors that `no_decay`, `no_trust` and `layerwise` put on single leaves' hyperparameters."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from torch import Tensor

from .._base.paths import Index
from .._base.selectors import select_some
from .resolved import Partition, ResolvedSpec
from .stage import EXEMPTIONS

LeafFactors: TypeAlias = Mapping[str, Sequence[Mapping[str, Sequence[float]]]]
"""`factors[partition][position of the rule][hyperparameter][leaf id]`."""


def resolve_leaf_factors(
    resolved: ResolvedSpec, index: Index, leaves: Sequence[Tensor], members: Mapping[str, Sequence[int]]
) -> LeafFactors:
    return {name: _factors(partition, index, leaves, members[name]) for name, partition in resolved.kept.items()}


def _factors(
    partition: Partition, index: Index, leaves: Sequence[Tensor], members: Sequence[int]
) -> list[dict[str, list[float]]]:
    found = []
    for _, rule in partition.prefixed:
        factors = {}
        for field, name in EXEMPTIONS.items():
            if (selector := getattr(rule, field, None)) is not None:
                spared = select_some(selector, index, leaves, field)
                factors[name] = [float(i not in spared) for i in range(len(leaves))]
        if partition.rates and rule is partition.optimizer:
            tables = [rates(index, leaves, members) for rates in partition.rates]
            factors["lr"] = [math.prod(table.get(i, 1.0) for table in tables) for i in range(len(leaves))]
        found.append(factors)
    return found
