"""Rprop: resilient backpropagation."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from ..._base.numbers import is_number
from ..._optim_core.hyper import Hyper, hyperparameter
from ..._optim_core.stage import Result, SlotKind, Slots
from .._rule import Rule


@dataclass(frozen=True)
class rprop(Rule):
    """`torch.optim.Rprop`: each weight has a step size `s`, which grows while its gradient keeps its sign.

        s = clamp(s * (etas[1] if grad * p > 0 else etas[0] if grad * p < 0 else 1), *step_sizes)
        p = 0 if grad * p < 0 else grad
        w = w - s * sign(p)

    As in torch, `lr` is only the `s` of a leaf's first update. Changing it later has no effect.

    Slots: `prev` (`p`) and `step_size` (`s`).

    Examples:
        >>> spec = optim.rprop(0.01, step_sizes=(1e-6, 1.0))
    """

    lr: Hyper = hyperparameter(1e-2)
    etas: tuple[Hyper, Hyper] = hyperparameter((0.5, 1.2), with_low=False)
    step_sizes: tuple[Hyper, Hyper] = hyperparameter((1e-6, 50.0), with_high=True)
    _: KW_ONLY
    maximize: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_override("etas", self.etas)
        self._check_override("step_sizes", self.step_sizes)

    def _check_override(self, name: str, value: Any) -> None:
        if name == "lr":
            return
        low, high = (float(item) if is_number(item) else float("nan") for item in value)
        if name == "etas" and (low >= 1 or high <= 1):
            raise ValueError(f"rprop's etas must be a factor below 1 and then one above 1, not {value}.")
        if low > high:
            raise ValueError(f"rprop's step_sizes must be the smallest and then the largest, not {value}.")

    def slots(self, param: Tensor) -> dict[str, Tensor]:
        initial = float(self.lr) if is_number(self.lr) else 0.0  # for display only: `apply` starts from c["lr"]
        return {"prev": torch.zeros_like(param), "step_size": torch.full_like(param, initial)}

    def slot_kinds(self) -> Mapping[str, SlotKind]:
        return {"prev": "wide", "step_size": "wide"}

    def coefficients(self, h: Mapping[str, Any]) -> dict[str, Tensor]:
        names, values = ("shrink", "grow", "smallest", "largest"), (*h["etas"], *h["step_sizes"])
        return {"lr": h["lr"], "step": h["step"], **dict(zip(names, values))}

    def apply(self, grad: Tensor, param: Tensor, slots: Slots, c: Slots) -> Result:
        grad = -grad if self.maximize else grad
        agreement = grad * slots["prev"]
        factor = torch.where(agreement > 0, c["grow"], torch.where(agreement < 0, c["shrink"], 1.0))
        size = (torch.where(c["step"] == 1, c["lr"], slots["step_size"]) * factor).clamp(c["smallest"], c["largest"])
        grad = torch.where(agreement < 0, 0.0, grad)
        return param - size * grad.sign(), {"prev": grad, "step_size": size}
