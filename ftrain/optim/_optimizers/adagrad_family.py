"""Adagrad, and its variants with moving averages: RMSprop and Adadelta."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from ..._base.selectors import Selector
from ..._base.tensors import safe_sqrt
from ..._optim_core.hyper import Hyper, hyperparameter, is_off
from ..._optim_core.stage import Result, SlotKind, Slots
from .._arguments import check_momentum_override, fixed_number
from .._rule import Rule
from .._terms import decayed, zeros


@dataclass(frozen=True)
class adagrad(Rule):
    """`torch.optim.Adagrad`. With `t` the leaf's update number:

        g = grad + weight_decay * w
        s = s + g**2                                # from initial_accumulator_value
        w = w - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)

    Slots: `sum` (`s`).

    Examples:
        >>> spec = optim.adagrad(0.1, initial_accumulator_value=0.1)
    """

    lr: Hyper = hyperparameter(1e-2)
    lr_decay: Hyper = hyperparameter(0.0)
    weight_decay: Hyper = hyperparameter(0.0)
    initial_accumulator_value: float = 0.0
    eps: Hyper = hyperparameter(1e-10)
    _: KW_ONLY
    maximize: bool = False
    no_decay: Selector = None

    def __post_init__(self) -> None:
        super().__post_init__()
        fixed_number(self, "initial_accumulator_value", self.initial_accumulator_value)

    def slots(self, param: Tensor) -> dict[str, Tensor]:
        return {"sum": torch.full_like(param, self.initial_accumulator_value)}

    def slot_kinds(self) -> Mapping[str, SlotKind]:
        return {"sum": "squares"}

    def coefficients(self, h: Mapping[str, Any]) -> dict[str, Tensor]:
        step_size = h["lr"] / (1 + (h["step"] - 1) * h["lr_decay"])
        return {"step_size": step_size, "eps": h["eps"], "decay": h["weight_decay"]}

    def apply(self, grad: Tensor, param: Tensor, slots: Slots, c: Slots) -> Result:
        grad, param = decayed(grad, param, c["decay"], self.maximize)
        total = slots["sum"] + grad * grad
        return param - c["step_size"] * grad / (safe_sqrt(total) + c["eps"]), {"sum": total}


@dataclass(frozen=True)
class rmsprop(Rule):
    """`torch.optim.RMSprop`.

        g = grad + weight_decay * w
        v = alpha * v + (1 - alpha) * g**2
        m = alpha * m + (1 - alpha) * g             # if centered, and else 0
        b = momentum * b + g / (sqrt(v - m**2) + eps)
        w = w - lr * b

    Where rounding makes `v - m**2` negative it counts as 0. torch gives NaN there.

    Slots: `square_avg` (`v`), `momentum_buffer` (`b`) unless `momentum` is 0, and `grad_avg` (`m`) if `centered`.

    Examples:
        >>> spec = optim.rmsprop(1e-3, momentum=0.9, centered=True)
    """

    lr: Hyper = hyperparameter(1e-2)
    alpha: Hyper = hyperparameter(0.99, high=1, with_high=True)
    eps: Hyper = hyperparameter(1e-8)
    weight_decay: Hyper = hyperparameter(0.0)
    momentum: Hyper = hyperparameter(0.0)
    centered: bool = False
    _: KW_ONLY
    maximize: bool = False
    no_decay: Selector = None

    def _check_override(self, name: str, value: Any) -> None:
        check_momentum_override(self, name, value)

    def slots(self, param: Tensor) -> dict[str, Tensor]:
        is_needed = {"square_avg": True, "momentum_buffer": not is_off(self.momentum), "grad_avg": self.centered}
        return zeros(param, *filter(is_needed.get, is_needed))

    def slot_kinds(self) -> Mapping[str, SlotKind]:
        """Centering subtracts two nearly equal slots, which rounding could leave negative."""
        return {"square_avg": "wide" if self.centered else "squares", "momentum_buffer": "signed", "grad_avg": "wide"}

    def coefficients(self, h: Mapping[str, Any]) -> dict[str, Tensor]:
        c = {name: h[name] for name in ("lr", "alpha", "eps", "weight_decay", "momentum")}
        return c | {"intake": 1 - h["alpha"]}

    def apply(self, grad: Tensor, param: Tensor, slots: Slots, c: Slots) -> Result:
        grad, param = decayed(grad, param, c["weight_decay"], self.maximize)
        variance = c["alpha"] * slots["square_avg"] + c["intake"] * grad * grad
        new = {"square_avg": variance}
        if self.centered:
            mean = new["grad_avg"] = slots["grad_avg"] + c["intake"] * (grad - slots["grad_avg"])
            variance = (variance - mean * mean).clamp(min=0)
        direction = grad / (safe_sqrt(variance) + c["eps"])
        if "momentum_buffer" in slots:
            direction = new["momentum_buffer"] = c["momentum"] * slots["momentum_buffer"] + direction
        return param - c["lr"] * direction, new


@dataclass(frozen=True)
class adadelta(Rule):
    """`torch.optim.Adadelta`.

        g = grad + weight_decay * w
        v = rho * v + (1 - rho) * g**2
        d = g * sqrt(u + eps) / sqrt(v + eps)
        u = rho * u + (1 - rho) * d**2
        w = w - lr * d

    Slots: `square_avg` (`v`) and `acc_delta` (`u`).

    Examples:
        >>> spec = optim.adadelta(rho=0.95)
    """

    lr: Hyper = hyperparameter(1.0)
    rho: Hyper = hyperparameter(0.9, high=1, with_high=True)
    eps: Hyper = hyperparameter(1e-6)
    weight_decay: Hyper = hyperparameter(0.0)
    _: KW_ONLY
    maximize: bool = False
    no_decay: Selector = None

    def slots(self, param: Tensor) -> dict[str, Tensor]:
        return zeros(param, "square_avg", "acc_delta")

    def slot_kinds(self) -> Mapping[str, SlotKind]:
        return {"square_avg": "squares", "acc_delta": "squares"}

    def coefficients(self, h: Mapping[str, Any]) -> dict[str, Tensor]:
        return {name: h[name] for name in ("lr", "rho", "eps", "weight_decay")} | {"intake": 1 - h["rho"]}

    def apply(self, grad: Tensor, param: Tensor, slots: Slots, c: Slots) -> Result:
        grad, param = decayed(grad, param, c["weight_decay"], self.maximize)
        square = c["rho"] * slots["square_avg"] + c["intake"] * grad * grad
        delta = safe_sqrt(slots["acc_delta"] + c["eps"]) / safe_sqrt(square + c["eps"]) * grad
        acc_delta = c["rho"] * slots["acc_delta"] + c["intake"] * delta * delta
        return param - c["lr"] * delta, {"square_avg": square, "acc_delta": acc_delta}
