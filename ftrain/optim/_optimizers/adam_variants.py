"""Adamax, NAdam and RAdam."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from ..._base.selectors import Selector
from ..._base.tensors import safe_sqrt
from ..._optim_core.hyper import Hyper, hyperparameter
from ..._optim_core.stage import Result, SlotKind, Slots
from .._rule import Rule
from .._terms import decay_coefficient, decayed, moment_coefficients, moments, zeros


@dataclass(frozen=True)
class adamax(Rule):
    """`torch.optim.Adamax`. With `t` the leaf's update number:

        g = grad + weight_decay * w
        m = beta1 * m + (1 - beta1) * g
        u = max(beta2 * u, abs(g) + eps)
        w = w - lr * m / (1 - beta1**t) / u

    Slots: `exp_avg` (`m`) and `exp_inf` (`u`).

    Examples:
        >>> spec = optim.adamax(2e-3)
    """

    lr: Hyper = hyperparameter(2e-3)
    betas: tuple[Hyper, Hyper] = hyperparameter((0.9, 0.999), high=1)
    eps: Hyper = hyperparameter(1e-8)
    weight_decay: Hyper = hyperparameter(0.0)
    _: KW_ONLY
    maximize: bool = False
    no_decay: Selector = None

    def slots(self, param: Tensor) -> dict[str, Tensor]:
        return zeros(param, "exp_avg", "exp_inf")

    def slot_kinds(self) -> Mapping[str, SlotKind]:
        return {"exp_avg": "signed", "exp_inf": "squares"}

    def coefficients(self, h: Mapping[str, Any]) -> dict[str, Tensor]:
        beta1, beta2 = h["betas"]
        return {
            "intake": 1 - beta1,
            "beta2": beta2,
            "step_size": h["lr"] / (1 - beta1 ** h["step"]),
            "eps": h["eps"],
            "decay": h["weight_decay"],
        }

    def apply(self, grad: Tensor, param: Tensor, slots: Slots, c: Slots) -> Result:
        grad, param = decayed(grad, param, c["decay"], self.maximize)
        mean = slots["exp_avg"] + c["intake"] * (grad - slots["exp_avg"])
        peak = torch.maximum(c["beta2"] * slots["exp_inf"], grad.abs() + c["eps"])
        return param - c["step_size"] * mean / peak, {"exp_avg": mean, "exp_inf": peak}


@dataclass(frozen=True)
class nadam(Rule):
    """`torch.optim.NAdam`: Adam with Nesterov momentum, which warms up. With `g`, `m`, `v` and `t` as in `adam`:

        mu(t) = beta1 * (1 - 0.96**(t * momentum_decay) / 2)
        p(t) = mu(1) * ... * mu(t)
        n = mu(t + 1) * m / (1 - p(t + 1)) + (1 - mu(t)) * g / (1 - p(t))
        w = w - lr * n / (sqrt(v / (1 - beta2**t)) + eps)

    Slots: `exp_avg` (`m`), `exp_avg_sq` (`v`), and one number for each leaf, `mu_product` (`p`).

    Examples:
        >>> spec = optim.nadam(2e-3, weight_decay=0.01, decoupled_weight_decay=True)
    """

    lr: Hyper = hyperparameter(2e-3)
    betas: tuple[Hyper, Hyper] = hyperparameter((0.9, 0.999), high=1)
    eps: Hyper = hyperparameter(1e-8)
    weight_decay: Hyper = hyperparameter(0.0)
    momentum_decay: Hyper = hyperparameter(4e-3)
    decoupled_weight_decay: bool = False
    _: KW_ONLY
    maximize: bool = False
    no_decay: Selector = None

    def slots(self, param: Tensor) -> dict[str, Tensor]:
        return zeros(param, "exp_avg", "exp_avg_sq")

    def slot_kinds(self) -> Mapping[str, SlotKind]:
        return {"exp_avg": "signed", "exp_avg_sq": "squares"}

    def scalars(self) -> dict[str, float]:
        return {"mu_product": 1.0}

    def coefficients(self, h: Mapping[str, Any]) -> dict[str, Tensor]:
        (beta1, beta2), step = h["betas"], h["step"]
        mu, next_mu = (beta1 * (1 - 0.5 * 0.96 ** (t * h["momentum_decay"])) for t in (step, step + 1))
        product = h["mu_product"] * mu
        return moment_coefficients(beta1, beta2) | {
            "mu_product": product,
            "on_grad": h["lr"] * (1 - mu) / (1 - product),
            "on_mean": h["lr"] * next_mu / (1 - product * next_mu),
            "correction": (1 - beta2**step).rsqrt(),
            "eps": h["eps"],
            "decay": decay_coefficient(h, self.decoupled_weight_decay),
        }

    def apply(self, grad: Tensor, param: Tensor, slots: Slots, c: Slots) -> Result:
        grad, param = decayed(grad, param, c["decay"], self.maximize, self.decoupled_weight_decay)
        new = moments(grad, slots, c)
        ahead = c["on_grad"] * grad + c["on_mean"] * new["exp_avg"]
        return param - ahead / (safe_sqrt(new["exp_avg_sq"]) * c["correction"] + c["eps"]), new


@dataclass(frozen=True)
class radam(Rule):
    """`torch.optim.RAdam`: momentum alone until the variance can be trusted. With `m`, `v` and `t` as in `adam`:

        limit = 2 / (1 - beta2) - 1
        rho = limit - 2 * t * beta2**t / (1 - beta2**t)
        r = sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
        w = w - lr * m / (1 - beta1**t) * (r * sqrt(1 - beta2**t) / (sqrt(v) + eps) if rho > 5 else 1)

    Slots: `exp_avg` (`m`) and `exp_avg_sq` (`v`).

    Examples:
        >>> spec = optim.radam(1e-3)
    """

    lr: Hyper = hyperparameter(1e-3)
    betas: tuple[Hyper, Hyper] = hyperparameter((0.9, 0.999), high=1)
    eps: Hyper = hyperparameter(1e-8)
    weight_decay: Hyper = hyperparameter(0.0)
    decoupled_weight_decay: bool = False
    _: KW_ONLY
    maximize: bool = False
    no_decay: Selector = None

    def slots(self, param: Tensor) -> dict[str, Tensor]:
        return zeros(param, "exp_avg", "exp_avg_sq")

    def slot_kinds(self) -> Mapping[str, SlotKind]:
        return {"exp_avg": "signed", "exp_avg_sq": "squares"}

    def coefficients(self, h: Mapping[str, Any]) -> dict[str, Tensor]:
        (beta1, beta2), step = h["betas"], h["step"]
        limit, unbias = 2 / (1 - beta2) - 1, 1 - beta2**step
        rho = limit - 2 * step * beta2**step / unbias
        adapts = rho > 5
        rho, limit = rho.clamp(min=5), limit.clamp(min=5)  # the branch not taken must have a finite derivative
        rectifier = ((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho) * unbias).sqrt()
        return moment_coefficients(beta1, beta2) | {
            "step_size": h["lr"] / (1 - beta1**step) * torch.where(adapts, rectifier, 1.0),
            "adapts": adapts.to(step.dtype),
            "floor": torch.where(adapts, h["eps"], 1.0),
            "decay": decay_coefficient(h, self.decoupled_weight_decay),
        }

    def apply(self, grad: Tensor, param: Tensor, slots: Slots, c: Slots) -> Result:
        grad, param = decayed(grad, param, c["decay"], self.maximize, self.decoupled_weight_decay)
        new = moments(grad, slots, c)
        return param - c["step_size"] * new["exp_avg"] / (c["adapts"] * safe_sqrt(new["exp_avg_sq"]) + c["floor"]), new
