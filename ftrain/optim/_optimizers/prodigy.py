"""Prodigy."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from ..._base.selectors import Selector
from ..._base.tensors import safe_sqrt, to_device_async
from ..._optim_core.hyper import Hyper, Range, hyperparameter
from ..._optim_core.stage import Result, Slots
from .._arguments import fixed_number
from .._rule import GlobalRule
from .._terms import zeros


@dataclass(frozen=True)
class prodigy(GlobalRule):
    """Prodigy (Mishchenko and Defazio, 2024): AdamW that estimates its step size `d`. Leave the peak of `lr` at 1.

        m = beta1 * m + (1 - beta1) * d * grad
        v = beta2 * v + (1 - beta2) * (d * grad)**2
        s = beta3 * s + lr * d**2 * grad                    # without lr, if safeguard_warmup
        r = beta3 * r + lr * d**2 * sum(grad * (w0 - w))    # both sums span the partition's leaves with gradients
        d_next = max(d, d_coef * r / sum(abs(s)))           # at most growth_rate * d, once it has left d0
        w = w - lr * d * (m / (sqrt(v) + d_next * eps) + weight_decay * w)

    The arguments and results match the prodigyopt package. `beta3` defaults to `sqrt(beta2)`.
    `use_bias_correction` multiplies `lr` by Adam's correction, and `decouple=False` adds the decay to the gradient.

    Slots: `exp_avg` (`m`), `exp_avg_sq` (`v`), `s` and `p0` (`w0`, the first weights). The estimate is one number,
    `state.opt_state[partition]["d"]`, as are `d0`, `d_max`, `d_numerator` (`r`) and the count `estimates`.

    Examples:
        >>> spec = optim.prodigy(ftrain.schedules.cosine(1.0, 0.0, 1000), weight_decay=0.01)
    """

    lr: Hyper = hyperparameter(1.0)
    betas: tuple[Hyper, Hyper] = hyperparameter((0.9, 0.999), high=1)
    beta3: Hyper | None = hyperparameter(None, high=1)
    eps: Hyper = hyperparameter(1e-8, with_low=False)
    weight_decay: Hyper = hyperparameter(0.0)
    _: KW_ONLY
    decouple: bool = True
    use_bias_correction: bool = False
    safeguard_warmup: bool = False
    d0: float = 1e-6
    d_coef: Hyper = hyperparameter(1.0, with_low=False)
    growth_rate: Hyper = hyperparameter(math.inf, low=1, with_high=True)
    no_decay: Selector = None

    def __post_init__(self) -> None:
        super().__post_init__()
        fixed_number(self, "d0", self.d0, Range(with_low=False))

    def slots(self, param: Tensor) -> dict[str, Tensor]:
        return zeros(param, "exp_avg", "exp_avg_sq", "s") | {"p0": param}

    def _shared(self) -> dict[str, float]:
        return {"d0": self.d0, "d": self.d0, "d_max": self.d0, "d_numerator": 0.0, "estimates": 0.0}

    def coefficients(self, h: Mapping[str, Any]) -> dict[str, Tensor]:
        (beta1, beta2), moves = h["betas"], h["lr"] > 0  # at a rate of 0, nothing is learned from the gradient
        return {name: h[name] for name in ("lr", "eps", "weight_decay", "d_coef", "growth_rate")} | {
            "first": h["step"] == 1,
            "moves": moves,
            "intake1": (1 - beta1) * moves,
            "intake2": (1 - beta2) * moves,
            "intake3": (1 - h.get("beta3", beta2.sqrt())) * moves,
        }

    def _apply_all(
        self,
        grads: Sequence[Tensor],
        params: Sequence[Tensor],
        slots: Sequence[Slots],
        c: Sequence[Slots],
        shared: Slots,
    ) -> tuple[list[Result], dict[str, Tensor]]:
        d, d0 = shared["d"], shared["d0"]
        h = {name: _cast_like(value, d) for name, value in c[0].items()}
        rate = d * h["lr"]
        if self.use_bias_correction:
            correction1, correction2 = (1 - (1 - h[f"intake{k}"]) ** (shared["estimates"] + 1) for k in (1, 2))
            rate = rate * safe_sqrt(correction2) / torch.where(correction1 > 0, correction1, 1.0)
        weight = d / d0 * (d * h["moves"] if self.safeguard_warmup else rate)  # / d0 avoids underflow

        new, progress, s_norm = [], torch.zeros_like(d), torch.zeros_like(d)
        for grad, param, old_slots, leaf_c in zip(grads, params, slots, c):
            grad = grad if self.decouple else grad + leaf_c["weight_decay"] * param
            # The weights may have been replaced since init.
            origin = torch.where(leaf_c["first"] > 0, param, old_slots["p0"])
            scaled = _cast_like(d, grad) * grad
            mean = old_slots["exp_avg"].lerp(scaled, leaf_c["intake1"])
            square = old_slots["exp_avg_sq"].lerp(scaled.square(), leaf_c["intake2"])
            s = (1 - leaf_c["intake3"]) * old_slots["s"] + _cast_like(weight, grad) * grad
            new.append({"exp_avg": mean, "exp_avg_sq": square, "s": s, "p0": origin})
            progress = progress + _cast_like((grad * (origin - param)).sum(), d)
            s_norm = s_norm + _cast_like(s.abs().sum(), d)

        estimated = self._estimate(shared, h, d / d0 * rate * progress, s_norm)
        rate, results = rate * (s_norm > 0), []
        for param, new_slots, leaf_c in zip(params, new, c):
            direction = new_slots["exp_avg"] / (
                safe_sqrt(new_slots["exp_avg_sq"]) + _cast_like(estimated["d"], param) * leaf_c["eps"]
            )
            direction = direction + leaf_c["weight_decay"] * param if self.decouple else direction
            results.append((param - _cast_like(rate, param) * direction, new_slots))
        return results, estimated

    def _estimate(self, shared: Slots, h: Slots, progress: Tensor, s_norm: Tensor) -> dict[str, Tensor]:
        """Update the estimate of `d` and the other shared scalars. They are unchanged while `s` or `lr` is 0."""
        d, has_signal = shared["d"], (s_norm > 0) & (h["moves"] > 0)
        numerator = (1 - h["intake3"]) * shared["d_numerator"] + progress
        d_hat = h["d_coef"] * numerator / torch.where(has_signal, s_norm, 1.0)
        d_max = torch.maximum(shared["d_max"], d_hat)
        is_uncapped = (d == shared["d0"]) | h["growth_rate"].isinf()
        d = torch.where(is_uncapped, d_max, torch.minimum(d_max, d * torch.where(is_uncapped, 1.0, h["growth_rate"])))
        new = {"d": d, "d_max": d_max, "d_numerator": numerator, "estimates": shared["estimates"] + 1}
        return {name: torch.where(has_signal, value, shared[name]) for name, value in new.items()}


def _cast_like(number: Tensor, other: Tensor) -> Tensor:
    """Move `number` to the device and dtype of `other`, without a host-device sync."""
    return to_device_async(number, other.device).to(other.dtype)
