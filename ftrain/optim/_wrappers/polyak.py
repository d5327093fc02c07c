"""Polyak averaging of a target network. `_update/polyak.py` pairs its leaves and moves them."""

from dataclasses import dataclass
from numbers import Number

from torch import Tensor

from ..._base.selectors import Selector, check_selector
from ..._optim_core.hyper import Hyper, hyperparameter
from ..._optim_core.resolved import Partition, ResolvedSpec
from ..._optim_core.stage import Result, Slots
from .._rule import Rule


@dataclass(frozen=True)
class polyak(Rule):
    """In a `partition`: a target network, whose leaves track those of `source`.

        target = target + tau * (source - target)

    `source` is a partition's name, or a selector for part of a partition or for several. A target moves just after each
    applied update of its source, and gets no gradient. It has a float32 master even if it doesn't require grad: in half
    precision a step of `tau = 0.005` would mostly round to nothing. Buffers are not averaged.

    Examples:
        >>> spec = optim.partition({"q": ("q.*", optim.adam(3e-4)), "target": ("target.*", optim.polyak("q", 0.005))})
    """

    source: Selector
    tau: Hyper = hyperparameter(0.005, high=1, with_high=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.source is ... or isinstance(self.source, Number | Tensor) or not self.source:
            raise TypeError(
                f"polyak's first argument is the name of the partition to follow, or a selector, not {self.source!r}."
            )
        check_selector(self.source, "polyak")

    def apply(self, grad: Tensor, param: Tensor, slots: Slots, c: Slots) -> Result:
        """Move the target towards the source's new weights, which are passed as `grad`."""
        return param.lerp(grad, c["tau"]), {}

    def _resolve(self) -> ResolvedSpec:
        return ResolvedSpec((Partition(rules=(self,), polyak_source=self.source),))
