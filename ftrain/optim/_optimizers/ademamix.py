"""AdEMAMix."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from ..._base.selectors import Selector
from ..._base.tensors import safe_sqrt
from ..._optim_core.hyper import Hyper, hyperparameter
from ..._optim_core.stage import Result, SlotKind, Slots
from .._arguments import check_whole
from .._rule import Rule
from .._terms import decay_coefficient, moment_coefficients, moments, zeros


@dataclass(frozen=True)
class ademamix(Rule):
    """AdEMAMix (Pagliardini et al., 2024): AdamW, with a second and much slower mean of the gradients.

        m = beta1 * m + (1 - beta1) * grad
        v = beta2 * v + (1 - beta2) * grad**2
        n = beta3 * n + (1 - beta3) * grad
        w = w - lr * ((m / (1 - beta1**t) + alpha * n) / (sqrt(v / (1 - beta2**t)) + eps) + weight_decay * w)

    Over `slow_warmup_steps` updates, `alpha` rises linearly from 0, and so does the slow mean's half-life from that of
    `beta1`. When training from scratch, set it to the length of the run.

    Slots: `exp_avg` (`m`), `exp_avg_sq` (`v`) and `exp_avg_slow` (`n`).

    Examples:
        >>> spec = optim.ademamix(1e-3, weight_decay=0.1, slow_warmup_steps=100_000)
    """

    lr: Hyper = hyperparameter(1e-3)
    betas: tuple[Hyper, Hyper, Hyper] = hyperparameter((0.9, 0.999, 0.9999), high=1)
    alpha: Hyper = hyperparameter(5.0)
    eps: Hyper = hyperparameter(1e-8)
    weight_decay: Hyper = hyperparameter(0.0)
    _: KW_ONLY
    slow_warmup_steps: int = 0
    no_decay: Selector = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_whole(self, "slow_warmup_steps", 0)

    def slots(self, param: Tensor) -> dict[str, Tensor]:
        return zeros(param, "exp_avg", "exp_avg_sq", "exp_avg_slow")

    def slot_kinds(self) -> Mapping[str, SlotKind]:
        """Rounding errors would pile up over the slow average's long memory."""
        return {"exp_avg": "signed", "exp_avg_sq": "squares", "exp_avg_slow": "wide"}

    def coefficients(self, h: Mapping[str, Any]) -> dict[str, Tensor]:
        (beta1, beta2, beta3), step, alpha = h["betas"], h["step"], h["alpha"]
        if self.slow_warmup_steps:
            progress = (step / self.slow_warmup_steps).clamp(max=1)
            alpha, beta3 = alpha * progress, ((1 - progress) / beta1.log() + progress / beta3.log()).reciprocal().exp()
        return {
            **moment_coefficients(beta1, beta2),
            "intake3": 1 - beta3,
            "step_size": h["lr"] / (1 - beta1**step),
            "slow_step_size": h["lr"] * alpha,
            "correction": (1 - beta2**step).rsqrt(),
            "eps": h["eps"],
            "decay": decay_coefficient(h, decoupled=True),
        }

    def apply(self, grad: Tensor, param: Tensor, slots: Slots, c: Slots) -> Result:
        new = moments(grad, slots, c)
        slow = new["exp_avg_slow"] = slots["exp_avg_slow"] + c["intake3"] * (grad - slots["exp_avg_slow"])
        mix = c["step_size"] * new["exp_avg"] + c["slow_step_size"] * slow
        return c["decay"] * param - mix / (safe_sqrt(new["exp_avg_sq"]) * c["correction"] + c["eps"]), new
