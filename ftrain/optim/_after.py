"""What follows the optimizer inside the same atomic step: constraints on the weights, and Polyak targets."""

import math
from dataclasses import dataclass
from numbers import Real

from torch import Tensor

from ._hyper import Hyper, hyperparameter
from ._program import Part, Program
from ._rule import Result, Rule, Slots


@dataclass(frozen=True)
class clip_weights(Rule):
    """After the optimizer in a chain: clamp every weight of the partition to `[low, high]`, as in a WGAN's critic.

    >>> spec = optim.chain(optim.rmsprop(5e-5), optim.clip_weights(-0.01, 0.01))
    """

    role = "weights"
    low: Hyper = hyperparameter(low=-math.inf)
    high: Hyper = hyperparameter(low=-math.inf, with_low=False, with_high=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.low, Real) and isinstance(self.high, Real) and float(self.low) > float(self.high):
            raise ValueError(f"clip_weights needs low <= high, not low={self.low} and high={self.high}.")

    def apply(self, grad: Tensor, param: Tensor, slots: Slots, c: Slots) -> Result:
        return param.clamp(c["low"], c["high"]), {}


@dataclass(frozen=True)
class polyak(Rule):
    """In a `partition`: leaves that trail those of the partition `source`, as a target network does.

        target = target + tau * (source - target)

    They move just after each applied update of `source`, get no gradient, and have float32 masters even if they don't
    require grad: in half precision a step of `tau = 0.005` would mostly round to nothing. Buffers are not averaged.

    >>> spec = optim.partition({"q": ("q.*", optim.adam(3e-4)), "target": ("target.*", optim.polyak("q", tau=0.005))})
    """

    source: str
    tau: Hyper = hyperparameter(0.005, high=1, with_high=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.source, str) or not self.source:
            raise TypeError(f"polyak's first argument is the name of the partition to follow, not {self.source!r}.")

    def apply(self, grad: Tensor, param: Tensor, slots: Slots, c: Slots) -> Result:
        """`grad` is the source's new weights."""
        return param.lerp(grad, c["tau"]), {}

    def _program(self) -> Program:
        return Program((Part(rules=(self,), follows=self.source),))
