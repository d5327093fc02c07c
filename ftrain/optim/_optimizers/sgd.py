"""Stochastic gradient descent."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from ..._base.selectors import Selector
from ..._optim_core.hyper import Hyper, hyperparameter, is_off
from ..._optim_core.stage import Result, SlotKind, Slots
from .._arguments import check_momentum_override
from .._rule import Rule
from .._terms import decayed


@dataclass(frozen=True)
class sgd(Rule):
    """`torch.optim.SGD`.

        g = grad + weight_decay * w
        b = momentum * b + (1 - dampening) * g      # b = g on a leaf's first update
        w = w - lr * (g + momentum * b if nesterov else b)

    Slots: `momentum_buffer` (`b`), or none if `momentum` is 0.

    Examples:
        >>> spec = optim.sgd(0.1, momentum=0.9, nesterov=True)
    """

    lr: Hyper = hyperparameter(1e-3)
    momentum: Hyper = hyperparameter(0.0)
    dampening: Hyper = hyperparameter(0.0, high=1, with_high=True)
    weight_decay: Hyper = hyperparameter(0.0)
    nesterov: bool = False
    _: KW_ONLY
    maximize: bool = False
    no_decay: Selector = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and (is_off(self.momentum) or not is_off(self.dampening)):
            raise ValueError("nesterov=True needs a momentum above 0, and no dampening.")

    def _check_override(self, name: str, value: Any) -> None:
        check_momentum_override(self, name, value)

    def slots(self, param: Tensor) -> dict[str, Tensor]:
        return {} if is_off(self.momentum) else {"momentum_buffer": torch.zeros_like(param)}

    def slot_kinds(self) -> Mapping[str, SlotKind]:
        return {"momentum_buffer": "signed"}

    def coefficients(self, h: Mapping[str, Any]) -> dict[str, Tensor]:
        c = {"lr": h["lr"], "weight_decay": h["weight_decay"]}
        if not is_off(self.momentum):
            undamped = (h["step"] == 1) | (h["momentum"] == 0)
            c |= {"momentum": h["momentum"], "intake": torch.where(undamped, 1.0, 1 - h["dampening"])}
        return c

    def apply(self, grad: Tensor, param: Tensor, slots: Slots, c: Slots) -> Result:
        grad, param = decayed(grad, param, c["weight_decay"], self.maximize)
        if not slots:
            return param - c["lr"] * grad, {}
        buffer = c["momentum"] * slots["momentum_buffer"] + c["intake"] * grad
        direction = grad + c["momentum"] * buffer if self.nesterov else buffer
        return param - c["lr"] * direction, {"momentum_buffer": buffer}
