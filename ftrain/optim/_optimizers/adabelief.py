"""AdaBelief."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from ..._base.selectors import Selector
from ..._base.tensors import safe_sqrt
from ..._optim_core.hyper import Hyper, hyperparameter
from ..._optim_core.stage import Result, SlotKind, Slots
from .._rule import Rule
from .._terms import decay_coefficient, moment_coefficients, zeros


@dataclass(frozen=True)
class adabelief(Rule):
    """AdaBelief (Zhuang et al., 2020): AdamW, dividing by the gradient's spread around its mean.

        m = beta1 * m + (1 - beta1) * grad
        s = beta2 * s + (1 - beta2) * (grad - m)**2 + eps
        w = w - lr * (m / (1 - beta1**t) / (sqrt(s / (1 - beta2**t)) + eps) + weight_decay * w)

    `eps` is also added under the root, so its default is about Adam's squared. There is no rectification.

    Slots: `exp_avg` (`m`) and `exp_avg_var` (`s`).

    Examples:
        >>> spec = optim.adabelief(1e-3, weight_decay=0.01)
    """

    lr: Hyper = hyperparameter(1e-3)
    betas: tuple[Hyper, Hyper] = hyperparameter((0.9, 0.999), high=1)
    eps: Hyper = hyperparameter(1e-16)
    weight_decay: Hyper = hyperparameter(0.0)
    _: KW_ONLY
    no_decay: Selector = None

    def slots(self, param: Tensor) -> dict[str, Tensor]:
        return zeros(param, "exp_avg", "exp_avg_var")

    def slot_kinds(self) -> Mapping[str, SlotKind]:
        return {"exp_avg": "signed", "exp_avg_var": "squares"}

    def coefficients(self, h: Mapping[str, Any]) -> dict[str, Tensor]:
        (beta1, beta2), step = h["betas"], h["step"]
        return {
            **moment_coefficients(beta1, beta2),
            "step_size": h["lr"] / (1 - beta1**step),
            "correction": (1 - beta2**step).rsqrt(),
            "eps": h["eps"],
            "decay": decay_coefficient(h, decoupled=True),
        }

    def apply(self, grad: Tensor, param: Tensor, slots: Slots, c: Slots) -> Result:
        mean = slots["exp_avg"] + c["intake1"] * (grad - slots["exp_avg"])
        variance = c["beta2"] * slots["exp_avg_var"] + c["intake2"] * (grad - mean).square() + c["eps"]
        param = c["decay"] * param - c["step_size"] * mean / (safe_sqrt(variance) * c["correction"] + c["eps"])
        return param, {"exp_avg": mean, "exp_avg_var": variance}
