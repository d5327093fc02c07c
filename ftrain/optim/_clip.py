"""Clipping by the norm of all gradients together."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from ._hyper import Hyper, hyperparameter
from ._program import Part, Program
from ._spec import Spec


@dataclass(frozen=True)
class clip_by_global_norm(Spec):
    """`torch.nn.utils.clip_grad_norm_`: multiply the gradients by `min(1, max_norm / (norm + 1e-6))`.

    Before a `partition` the norm spans the active partitions of a loss. Inside one, it spans that partition.

    >>> spec = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(3e-4))
    """

    max_norm: Hyper = hyperparameter(with_high=True)

    def _factor(self, norm: Tensor, h: Mapping[str, Tensor]) -> Tensor:
        return (h["max_norm"] / (norm + 1e-6)).clamp(max=1)

    def _program(self) -> Program:
        return Program((Part(clips=(self,)),))
