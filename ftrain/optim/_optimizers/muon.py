"""Muon: momentum, orthogonalized by Newton-Schulz iterations."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ..._base.errors import unknown
from ..._base.selectors import Selector
from ..._optim_core.hyper import Hyper, Range, hyperparameter
from ..._optim_core.stage import Result, Slots
from .._arguments import check_length, check_real, check_whole, fixed_number
from .._rule import Rule
from .._terms import decay_coefficient, zeros

_ADJUSTMENTS = ("original", "match_rms_adamw")


@dataclass(frozen=True)
class muon(Rule):
    """`torch.optim.Muon`, for matrices. Give all other leaves, and embeddings and heads, to AdamW in a `partition`.

        b = momentum * b + (1 - momentum) * grad
        x = momentum * b + (1 - momentum) * grad if nesterov else b
        x = x / max(norm(x), eps)
        x = p * x + (q * G + r * G @ G) @ x         # ns_steps times, with G = x @ x.T and ns_coefficients p, q, r
        w = (1 - lr * weight_decay) * w - lr * k * x

    `k` is `sqrt(max(1, rows / columns))`, or `0.2 * sqrt(max(rows, columns))` with `adjust_lr_fn="match_rms_adamw"`,
    which suits a learning rate tuned for AdamW. The iterations run in `ns_dtype`. torch always uses bfloat16, but
    float32 is faster on a processor without bfloat16 units, and precise enough for meta-gradients.

    Slots: `momentum_buffer` (`b`).

    Examples:
        >>> matrices = lambda path, leaf: leaf.ndim == 2
        >>> spec = optim.partition({"matrices": (matrices, optim.muon(0.02)), "rest": (..., optim.adamw(3e-4))})
    """

    scope = "leaf"
    _takes_batches = "broadcast"  # vmap would split `addmm` in three, and round each part to bfloat16
    lr: Hyper = hyperparameter(1e-3)
    weight_decay: Hyper = hyperparameter(0.1)
    momentum: Hyper = hyperparameter(0.95, high=1, with_high=True)
    nesterov: bool = True
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    eps: Hyper = hyperparameter(1e-7)
    ns_steps: int = 5
    adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None
    _: KW_ONLY
    no_decay: Selector = None
    ns_dtype: torch.dtype = torch.bfloat16

    def __post_init__(self) -> None:
        super().__post_init__()
        check_whole(self, "ns_steps", 0)
        fixed_number(self, "ns_steps", self.ns_steps, Range(0, 100))
        check_length(self, "ns_coefficients", 3)
        finite = Range(-math.inf, with_low=False)
        checked = tuple(fixed_number(self, "ns_coefficients", value, finite) for value in self.ns_coefficients)
        object.__setattr__(self, "ns_coefficients", checked)
        if self.adjust_lr_fn not in (None, *_ADJUSTMENTS):
            raise unknown("adjust_lr_fn", self.adjust_lr_fn, _ADJUSTMENTS)
        if self.ns_dtype not in (torch.bfloat16, torch.float32, torch.float64):
            raise ValueError(f"muon's ns_dtype must be torch.bfloat16, float32 or float64, not {self.ns_dtype!r}.")

    def check(self, path: str, param: Tensor) -> None:
        check_real(self, path, param)
        if param.ndim != 2:
            raise ValueError(
                f"muon takes only matrices, but {path!r} has the shape {tuple(param.shape)}. Use optim.partition("
                '{"matrices": (lambda path, leaf: leaf.ndim == 2, optim.muon()), "rest": (..., optim.adamw())}).'
            )

    def slots(self, param: Tensor) -> dict[str, Tensor]:
        return zeros(param, "momentum_buffer")

    def coefficients(self, h: Mapping[str, Any]) -> dict[str, Tensor]:
        c = {name: h[name] for name in ("lr", "momentum", "eps")}
        return c | {"intake": 1 - h["momentum"], "decay": decay_coefficient(h, decoupled=True)}

    def apply(self, grad: Tensor, param: Tensor, slots: Slots, c: Slots) -> Result:
        buffer = slots["momentum_buffer"].lerp(grad, c["intake"])
        direction = grad.lerp(buffer, c["momentum"]) if self.nesterov else buffer
        rows, columns = param.shape[-2:]
        if rows > columns:  # transpose, so that the Gram matrix is the smaller of the two
            direction = self._orthogonalized(direction.mT, c["eps"]).mT
        else:
            direction = self._orthogonalized(direction, c["eps"])
        if self.adjust_lr_fn == "match_rms_adamw":
            factor = 0.2 * math.sqrt(max(rows, columns))
        else:
            factor = math.sqrt(max(1, rows / max(columns, 1)))
        moved = torch.addcmul(c["decay"] * param, -factor * c["lr"], direction.to(param.dtype))
        return moved, {"momentum_buffer": buffer}

    def _orthogonalized(self, matrix: Tensor, eps: Tensor) -> Tensor:
        linear, cubic, quintic = self.ns_coefficients
        x = matrix.to(self.ns_dtype)
        x = x / torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True).clamp(min=eps.to(x.dtype))
        addmm = torch.addmm if x.ndim == 2 else torch.baddbmm
        for _ in range(self.ns_steps):
            gram = x @ x.mT
            x = addmm(x, addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
        return x
