"""Schedule-free AdamW."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from ..._base.selectors import Selector
from ..._base.tensors import safe_sqrt
from ..._optim_core.hyper import Hyper, hyperparameter
from ..._optim_core.stage import Result, SlotKind, Slots
from .._arguments import check_whole
from .._rule import Rule


@dataclass(frozen=True)
class schedule_free_adamw(Rule):
    """Schedule-free AdamW (Defazio et al., 2024), which averages the weights instead of decaying the learning rate.

        v = beta2 * v + (1 - beta2) * grad**2
        z = z - lr * (grad / (sqrt(v / (1 - beta2**t)) + eps) + weight_decay * w)
        x = the mean of every z so far, each weighted by t**r * (the largest lr until then)**weight_lr_power
        w = beta1 * x + (1 - beta1) * z

    `state.params` holds `w`, where gradients are taken. Evaluate and export `x`: `bind(state, averaged=True)` and
    `write_back(state, averaged=True)` give it. `lr` rises linearly over `warmup_steps`, which `info.lr` doesn't show.

    Slots: `z`, `exp_avg_sq` (`v`), and three numbers for each leaf, `interpolation`, `lr_max` and `weight_sum`.

    Examples:
        >>> spec = optim.schedule_free_adamw(2.5e-3, warmup_steps=1000)
    """

    lr: Hyper = hyperparameter(2.5e-3)
    betas: tuple[Hyper, Hyper] = hyperparameter((0.9, 0.999), high=1, with_low=False)
    eps: Hyper = hyperparameter(1e-8)
    weight_decay: Hyper = hyperparameter(0.0)
    warmup_steps: int = 0
    r: Hyper = hyperparameter(0.0)
    weight_lr_power: Hyper = hyperparameter(2.0)
    _: KW_ONLY
    no_decay: Selector = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_whole(self, "warmup_steps", 0)

    def _check_amendment(self, name: str) -> None:
        raise ValueError(
            f"{name} can't be combined with schedule_free_adamw: it would move the weights, and so corrupt the "
            "average that is derived from them. Use optim.adamw with a schedule."
        )

    def slots(self, param: Tensor) -> dict[str, Tensor]:
        return {"z": param, "exp_avg_sq": torch.zeros_like(param)}

    def slot_kinds(self) -> Mapping[str, SlotKind]:
        return {"z": "weights", "exp_avg_sq": "squares"}

    def scalars(self) -> dict[str, float]:
        """The average `x` is not stored. It is recovered from `w`, `z` and `interpolation`, the last `beta1` used."""
        return {"interpolation": 1.0, "lr_max": 0.0, "weight_sum": 0.0}

    def coefficients(self, h: Mapping[str, Any]) -> dict[str, Tensor]:
        (beta1, beta2), step = h["betas"], h["step"]
        lr = h["lr"] * (step / max(self.warmup_steps, 1)).clamp(max=1)
        lr_max = torch.maximum(h["lr_max"], lr)
        weight = step ** h["r"] * lr_max ** h["weight_lr_power"]
        weight_sum = h["weight_sum"] + weight
        old_share = beta1 * (1 - weight / torch.where(weight_sum > 0, weight_sum, 1.0))
        return {
            "interpolation": beta1,
            "lr_max": lr_max,
            "weight_sum": weight_sum,
            "first": step == 1,
            "pull": 1 - old_share / h["interpolation"],
            "step_size": lr * (1 - old_share),
            "lr": lr,
            "beta2": beta2,
            "intake2": 1 - beta2,
            "correction": (1 - beta2**step).rsqrt(),
            "eps": h["eps"],
            "weight_decay": h["weight_decay"],
        }

    def apply(self, grad: Tensor, param: Tensor, slots: Slots, c: Slots) -> Result:
        z = torch.where(c["first"] > 0, param, slots["z"])  # the weights may have been replaced since init
        square = c["beta2"] * slots["exp_avg_sq"] + c["intake2"] * grad * grad
        direction = grad / (safe_sqrt(square) * c["correction"] + c["eps"]) + c["weight_decay"] * param
        param = param + (c["pull"] * (z - param) - c["step_size"] * direction)
        return param, {"z": z - c["lr"] * direction, "exp_avg_sq": square}
