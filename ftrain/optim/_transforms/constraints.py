"""Constraints on the weights, applied after the optimizer inside the same atomic step."""

import math
from dataclasses import dataclass

from torch import Tensor

from ..._base.numbers import is_number
from ..._optim_core.hyper import Hyper, hyperparameter
from ..._optim_core.stage import Result, Slots
from .._rule import Rule


@dataclass(frozen=True)
class clip_weights(Rule):
    """After the optimizer in a chain: clamp every weight of the partition to `[low, high]`, as in a WGAN's critic.

    Examples:
        >>> spec = optim.chain(optim.rmsprop(5e-5), optim.clip_weights(-0.01, 0.01))
    """

    role = "weights"
    low: Hyper = hyperparameter(low=-math.inf)
    high: Hyper = hyperparameter(low=-math.inf, with_low=False, with_high=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if is_number(self.low) and is_number(self.high) and float(self.low) > float(self.high):
            raise ValueError(f"clip_weights needs low <= high, not low={self.low} and high={self.high}.")

    def apply(self, grad: Tensor, param: Tensor, slots: Slots, c: Slots) -> Result:
        return param.clamp(c["low"], c["high"]), {}
