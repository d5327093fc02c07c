"""Layer-wise learning rates."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from torch import Tensor

from ..._base.paths import Index
from ..._base.selectors import check_selector, select_some
from ..._optim_core.resolved import Partition
from .wrapper import Wrapper


@dataclass(frozen=True)
class layerwise(Wrapper):
    """Wrap `spec` to multiply each leaf's learning rate by a factor, which is computed once, at `init`.

    Args:
        spec: An optimizer, a chain or a partition.
        factors: `{glob: factor}`, where a leaf's first matching glob counts and an unmatched leaf gets 1, or a
            function `(path, leaf) -> factor`, which is called only for the leaves that `spec` trains.

    Examples:
        >>> spec = optim.layerwise(optim.adamw(1e-4), {"embeddings.*": 0.1, "head.*": 10})
    """

    factors: Mapping[str, float] | Callable[[str, Tensor], float]

    def __post_init__(self) -> None:
        if isinstance(self.factors, Mapping):
            for glob in self.factors:
                check_selector(glob, "layerwise")
            object.__setattr__(self, "factors", {glob: _factor(glob, value) for glob, value in self.factors.items()})
        elif not callable(self.factors):
            raise TypeError("layerwise takes {glob: factor} or a function (path, leaf) -> factor.")
        super().__post_init__()

    def _rates(self, index: Index, leaves: Sequence[Tensor], members: Sequence[int]) -> dict[int, float]:
        """The learning-rate factors by leaf id. `members` are the ids of the partition's leaves."""
        if not isinstance(self.factors, Mapping):
            return {i: _factor(index.paths[i], self.factors(index.paths[i], leaves[i])) for i in members}
        by_leaf: dict[int, float] = {}
        for glob, factor in self.factors.items():
            matched = select_some(glob, index, leaves, "layerwise's glob")
            if glob != "*" and matched <= by_leaf.keys():
                raise ValueError(
                    f"layerwise's glob {glob!r} has no effect: the first glob that takes a leaf counts, and earlier "
                    "ones take all of its leaves. Put the narrower glob first."
                )
            by_leaf = dict.fromkeys(matched, factor) | by_leaf
        return by_leaf

    def _change(self, partition: Partition) -> Partition:
        assert partition.optimizer is not None
        if partition.optimizer.scope in ("global", "external") or "lr" not in partition.optimizer._hyperparameters:
            raise ValueError(f"{partition.optimizer._kind()} has no learning rate for each leaf. Use optim.partition.")
        return replace(partition, rates=(*partition.rates, self._rates))


def _factor(where: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"layerwise's factor for {where!r} must be a finite number, at least 0, not {value!r}.")
    return float(value)
