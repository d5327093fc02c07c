"""The two passes, as functions of rows. The same functions run eagerly and are compiled.

Each takes tensors only, writes its results to some of them, and works for any number of rows.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._optim_core.fused_chain import FusedChain


@dataclass(frozen=True)
class SumSquaresKernel:
    """The first pass: each row's sum of squares, unscaled first so that a scaled gradient doesn't overflow."""

    def __call__(self, unscale: Tensor, grad: Tensor, out: Tensor) -> None:
        out.copy_((grad.to(out.dtype) * unscale).square().sum(1))


@dataclass(frozen=True)
class UpdateKernel:
    """The second pass: unscale, clip, optimizer, skip and the half copy.

    `table` has a row of scalars for each leaf: for each turn, `go`, `gain`, and the coefficients. `tensors` are the
    weights and every turn's slots; then, unless `in_place`, their destinations; then the half copy, if there is one.
    """

    update_args: tuple[tuple[FusedChain, tuple[tuple[str, ...], ...]], ...]
    """The maths of each, and the names of its rules' coefficients."""
    in_place: bool
    alike: bool = False
    """Whether it is known that every leaf steps, and with the same scalars."""

    def __call__(self, table: Tensor, row_leaves: Tensor, grad: Tensor, *tensors: Tensor) -> None:
        scalars = list(table[0].unbind() if self.alike else table[row_leaves].unsqueeze(-1).unbind(1))
        param, results, taken = tensors[0], [], 1
        for fused, coefficient_names in self.update_args:
            go, gain = scalars.pop(0), scalars.pop(0)
            coefficients = [{name: scalars.pop(0) for name in names} for names in coefficient_names]
            names = [name for pairs in fused.slots for _, name in pairs]
            slots = dict(zip(names, tensors[taken:]))
            taken += len(names)
            new_param, new_slots = fused.apply(grad.to(param.dtype) * gain, param, slots, coefficients)
            param = self._choose(go, new_param, param)
            results += [self._choose(go, new_slots[name], slots[name]) for name in names]
        targets = tensors if self.in_place else tensors[taken:]
        for target, result in zip(targets, [param, *results, param]):
            target.copy_(result)

    def _choose(self, go: Tensor, new: Tensor, old: Tensor) -> Tensor:
        return new if self.alike else torch.where(go > 0, new, old)
