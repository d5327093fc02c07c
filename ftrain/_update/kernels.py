"""The two passes, as functions of rows. The same functions run eagerly, are compiled, and are traced.

Each takes tensors only, writes its results to some of them, and works for any number of rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._state.flat_group import FlatGroup
from .._state.slots import HALF, SlotSpec
from .table import Columns, TableLayout, UpdateArgs, read_row


@dataclass(frozen=True)
class SumSquaresKernel:
    """The first pass: each row's sum of squares, unscaled first so that a scaled gradient doesn't overflow."""

    def __call__(self, unscale: Tensor, grad: Tensor, out: Tensor) -> None:
        out.copy_((grad.to(out.dtype) * unscale).square().sum(1))


@dataclass(frozen=True)
class UpdateKernel:
    """The second pass: unscale, clip, optimizer, skip and the half copy.

    `tensors` are the weights and every chain's slots; then, unless `in_place`, their destinations; then the half copy,
    if there is one.
    """

    columns: Columns
    specs: tuple[SlotSpec, ...]
    """How each destination is stored."""
    in_place: bool

    @staticmethod
    def of(group: FlatGroup, layout: TableLayout, in_place: bool) -> "UpdateKernel":
        if (kernel := layout.kernels.get((group, in_place))) is None:
            specs = tuple(map(group.slot_spec, layout.keys + [HALF] * bool(group.half)))
            kernel = layout.kernels[group, in_place] = UpdateKernel(layout.columns, specs, in_place)
        return kernel

    def __call__(self, table: Tensor, row_leaves: Tensor, grad: Tensor, *tensors: Tensor) -> None:
        chains = read_row(self.columns, table[row_leaves].unsqueeze(-1).unbind(1))
        self.write(self.compute(chains, True, table.dtype, grad, tensors), tensors)

    def compute(
        self, chains: Sequence[UpdateArgs], masked: bool, dtype: torch.dtype, grad: Tensor, tensors: Sequence[Tensor]
    ) -> list[Tensor]:
        """The new weights and slots, in `dtype`. Unless `masked`, every leaf is known to be updated."""
        param, results, taken = self.specs[0].codec.decode(tensors[0], dtype), [], 1
        grad = grad if grad.dtype == dtype else grad.to(dtype)
        for fused, apply_mask, grad_scale, coefficients in chains:
            names = [name for pairs in fused.slots for _, name in pairs]
            slots = {name: self.specs[k].codec.decode(tensors[k], dtype) for k, name in enumerate(names, taken)}
            taken += len(names)
            new_param, new_slots = fused.apply(grad * grad_scale, param, slots, coefficients)
            param = torch.where(apply_mask > 0, new_param, param) if masked else new_param
            results += [torch.where(apply_mask > 0, new_slots[n], slots[n]) if masked else new_slots[n] for n in names]
        return [param, *results]

    def write(self, results: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
        targets = tensors if self.in_place else tensors[len(results) :]
        for spec, target, result in zip(self.specs, targets, [*results, results[0]]):
            spec.codec.encode(result, target)
