"""Transforms that add momentum or weight decay to the gradient."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from ..._base.selectors import Selector
from ..._optim_core.hyper import Hyper, hyperparameter
from ..._optim_core.stage import Result, SlotKind, Slots, Stage
from .._arguments import maximizes
from .._rule import Rule
from .._terms import zeros


@dataclass(frozen=True)
class trace(Rule):
    """`optax.trace`: momentum, as a stage of a chain.

        b = decay * b + g
        g = g + decay * b if nesterov else b

    Slots: `trace.momentum_buffer` (`b`).

    Examples:
        >>> spec = optim.chain(optim.trace(0.9), optim.clip_by_value(1.0), optim.sgd(0.1))
    """

    role = "gradient"
    decay: Hyper = hyperparameter(high=1, with_high=True)
    nesterov: bool = False

    def slots(self, param: Tensor) -> dict[str, Tensor]:
        return zeros(param, "momentum_buffer")

    def slot_kinds(self) -> Mapping[str, SlotKind]:
        return {"momentum_buffer": "signed"}

    def apply(self, grad: Tensor, param: Tensor, slots: Slots, c: Slots) -> Result:
        buffer = c["decay"] * slots["momentum_buffer"] + grad
        return grad + c["decay"] * buffer if self.nesterov else buffer, {"momentum_buffer": buffer}


@dataclass(frozen=True)
class add_decayed_weights(Rule):
    """`optax.add_decayed_weights`: `g = g + weight_decay * w`, except for the leaves that `no_decay` selects.

    Before the scaling stages it is an L2 penalty. After them it is decoupled, as in AdamW.

    Examples:
        >>> spec = optim.chain(optim.scale_by_rms(), optim.add_decayed_weights(0.1, no_decay="*.bias"), optim.sgd(1e-3))
    """

    role = "gradient"
    weight_decay: Hyper = hyperparameter()
    _: KW_ONLY
    no_decay: Selector = None

    def _check_later_stages(self, rules: Sequence[Stage]) -> None:
        for rule in rules:
            if maximizes(rule):
                raise ValueError(
                    f"{rule._kind()} has maximize=True, so it would turn add_decayed_weights into growth. Use its own "
                    "weight_decay, or negate the loss instead."
                )

    def apply(self, grad: Tensor, param: Tensor, slots: Slots, c: Slots) -> Result:
        return grad + c["weight_decay"] * param, {}
