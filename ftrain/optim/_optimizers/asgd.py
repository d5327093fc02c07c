"""Averaged stochastic gradient descent."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from ..._base.selectors import Selector
from ..._optim_core.hyper import Hyper, hyperparameter
from ..._optim_core.stage import Result, SlotKind, Slots
from .._rule import Rule
from .._terms import decayed, zeros


@dataclass(frozen=True)
class asgd(Rule):
    """`torch.optim.ASGD`: SGD with a falling rate, which also keeps the mean of the weights after update `t0`.

        w = (1 - lambd * eta) * w - eta * (grad + weight_decay * w)         # eta starts at lr
        ax = ax + mu * (w - ax)                                             # mu starts at 1
        eta = lr / (1 + lambd * lr * t)**alpha
        mu = 1 / max(1, t - t0)

    As in torch, each update sets the rate of the next, so a change of `lr` acts one update late.

    Slots: `ax`, the averaged weights, and two numbers for each leaf, `eta` and `mu`.

    Examples:
        >>> spec = optim.asgd(0.01, t0=1000)
    """

    lr: Hyper = hyperparameter(1e-2)
    lambd: Hyper = hyperparameter(1e-4)
    alpha: Hyper = hyperparameter(0.75)
    t0: Hyper = hyperparameter(1e6, with_high=True)
    weight_decay: Hyper = hyperparameter(0.0)
    _: KW_ONLY
    maximize: bool = False
    no_decay: Selector = None

    def slots(self, param: Tensor) -> dict[str, Tensor]:
        return zeros(param, "ax")

    def slot_kinds(self) -> Mapping[str, SlotKind]:
        return {"ax": "weights"}

    def scalars(self) -> dict[str, float]:
        return {"eta": 0.0, "mu": 1.0}

    def coefficients(self, h: Mapping[str, Any]) -> dict[str, Tensor]:
        lr, step = h["lr"], h["step"]
        rate = torch.where(step == 1, lr, h["eta"])
        return {
            "rate": rate,
            "shrink": 1 - h["lambd"] * rate,
            "intake": h["mu"],
            "decay": h["weight_decay"],
            "eta": lr / (1 + h["lambd"] * lr * step) ** h["alpha"],
            "mu": 1 / (step - h["t0"]).clamp(min=1),
        }

    def apply(self, grad: Tensor, param: Tensor, slots: Slots, c: Slots) -> Result:
        grad, param = decayed(grad, param, c["decay"], self.maximize)
        param = c["shrink"] * param - c["rate"] * grad
        return param, {"ax": slots["ax"].lerp(param, c["intake"])}
