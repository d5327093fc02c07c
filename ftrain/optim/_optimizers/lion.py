"""Lion."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from ..._base.selectors import Selector
from ..._optim_core.hyper import Hyper, hyperparameter
from ..._optim_core.stage import Result, SlotKind, Slots
from .._rule import Rule
from .._terms import decay_coefficient, zeros


@dataclass(frozen=True)
class lion(Rule):
    """Lion (Chen et al., 2023), which steps by the sign of its momentum.

        w = w - lr * (sign(beta1 * m + (1 - beta1) * grad) + weight_decay * w)
        m = beta2 * m + (1 - beta2) * grad

    Its steps are larger than AdamW's: start from a tenth to a third of that `lr`, and raise the decay to match.

    Slots: `exp_avg` (`m`).

    Examples:
        >>> spec = optim.lion(1e-4, weight_decay=1.0, no_decay="*.bias")
    """

    lr: Hyper = hyperparameter(1e-4)
    betas: tuple[Hyper, Hyper] = hyperparameter((0.9, 0.99), high=1)
    weight_decay: Hyper = hyperparameter(0.0)
    _: KW_ONLY
    no_decay: Selector = None

    def slots(self, param: Tensor) -> dict[str, Tensor]:
        return zeros(param, "exp_avg")

    def slot_kinds(self) -> Mapping[str, SlotKind]:
        return {"exp_avg": "signed"}

    def coefficients(self, h: Mapping[str, Any]) -> dict[str, Tensor]:
        beta1, beta2 = h["betas"]
        decay = decay_coefficient(h, decoupled=True)
        return {"intake1": 1 - beta1, "intake2": 1 - beta2, "lr": h["lr"], "decay": decay}

    def apply(self, grad: Tensor, param: Tensor, slots: Slots, c: Slots) -> Result:
        mean = slots["exp_avg"]
        gap = grad - mean
        return c["decay"] * param - c["lr"] * (mean + c["intake1"] * gap).sign(), {"exp_avg": mean + c["intake2"] * gap}
