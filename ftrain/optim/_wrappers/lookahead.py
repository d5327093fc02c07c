"""Lookahead."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._optim_core.hyper import Hyper, hyperparameter
from ..._optim_core.stage import Result, SlotKind, Slots
from .._arguments import check_whole
from .wrapper import After


@dataclass(frozen=True)
class lookahead(After):
    """Lookahead (Zhang et al., 2019): wrap `spec` to keep slow weights. After every `k` applied updates:

        w = slow = slow + alpha * (w - slow)

    Slots: `lookahead.slow`, beside those of `spec`.

    Examples:
        >>> spec = optim.lookahead(optim.radam(1e-3), k=5, alpha=0.5)
    """

    k: int = 5
    alpha: Hyper = hyperparameter(0.5, high=1, with_high=True)

    def __post_init__(self) -> None:
        check_whole(self, "k", 1)
        super().__post_init__()

    def slots(self, param: Tensor) -> dict[str, Tensor]:
        return {"slow": param}

    def slot_kinds(self) -> Mapping[str, SlotKind]:
        return {"slow": "weights"}

    def coefficients(self, h: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"sync": h["step"] % self.k == 0, "alpha": h["alpha"]}

    def apply(self, grad: Tensor, param: Tensor, slots: Slots, c: Slots) -> Result:
        synced = slots["slow"] + c["alpha"] * (param - slots["slow"])
        return torch.where(c["sync"] > 0, synced, param), {"slow": torch.where(c["sync"] > 0, synced, slots["slow"])}
