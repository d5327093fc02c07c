"""The reference backend: the update leaf by leaf and out of place, which every other backend must match.

It is also the backend inside `torch.func` transforms, since it can be mapped and differentiated.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.modes import is_transformed
from .._base.tensors import constant, real, widest
from .._state.flat_buffer import FlatBuffer
from .._state.flat_group import FlatGroup
from .._state.narrow import NarrowBuffer
from .._state.rounding import LEAF_STRIDE, int32
from .._state.slots import HALF, WEIGHTS, Key
from .backend import FlatBuffers, reciprocal
from .table import ScalarTable, UpdateArgs, read_row


class ReferenceUpdate:
    def __init__(self, group: FlatGroup, grads: Sequence[Tensor | None]) -> None:
        self.group = group
        self.grads = [None if grad is None else real(grad).to(group.dtype) for grad in grads]

    def sum_squares(self, scale: Tensor) -> Tensor:
        wide, unscale = widest(self.group.device), reciprocal(scale, self.group.dtype)
        zero = constant(0.0, wide, self.group.device)
        self.sums = [zero if grad is None else (grad * unscale).square().sum(dtype=wide) for grad in self.grads]
        return sum((each for each in self.sums if each is not zero), zero)

    def leaf_squares(self) -> Tensor:
        return torch.stack(self.sums)

    def prepare(self, flat_buffers: FlatBuffers, table: ScalarTable) -> Callable[[], FlatBuffers]:
        layout = table.layout
        leaves = {key: list(flat_buffers[key].leaves) for key in layout.keys}
        is_updated: dict[tuple[Key, int], Tensor] = {}
        for k, (grad, row) in enumerate(zip(self.grads, table.values.unbind())):
            for name, args in zip(layout.partitions, read_row(layout.columns, row.unbind())):
                keys = [WEIGHTS, *((name, slot) for slot in args.fused.slot_names)]
                for key, tensor in zip(keys, self._update_leaf(args, grad, [leaves[key][k] for key in keys])):
                    leaves[key][k] = tensor
                    if key in self.group.narrow:
                        is_updated[key, k] = (args.apply_mask > 0) | is_updated.get((key, k), False)
        new = {key: flat_buffer for key, flat_buffer in flat_buffers.items() if key != HALF}
        for number, (key, tensors) in enumerate(leaves.items()):
            if key in self.group.narrow:
                flags = [is_updated[key, k] for k in range(len(tensors))]
                new[key] = self._encoded(key, flat_buffers[key], tensors, flags, table.seed, number)
            else:
                new[key] = FlatBuffer(self.group, tensors)
        return lambda: new

    def _encoded(
        self, key: Key, old: FlatBuffer, tensors: list[Tensor], flags: list[Tensor], seed: Any, number: int
    ) -> NarrowBuffer:
        """`tensors` rounded stochastically, but where a leaf's flag is false, the leaf as `old` stores it."""
        new = NarrowBuffer.empty(self.group, self.group.narrow[key])
        for k, (i, target) in enumerate(zip(self.group.leaf_ids, new.stored_leaves)):
            target.fill_stochastically(tensors[k], seed + int32(i * LEAF_STRIDE), number)
            for part, old_part in zip(target.parts, old.stored_leaves[k].parts):
                part.copy_(torch.where(flags[k], part, old_part))
        return new

    def _update_leaf(self, args: UpdateArgs, grad: Tensor | None, tensors: list[Tensor]) -> list[Tensor]:
        fused, applies, (param, *slots) = args.fused, args.apply_mask > 0, map(real, tensors)
        # A gradient that won't be applied is zeroed first, or its NaN would reach a derivative through `where`.
        grad = torch.zeros_like(param) if grad is None else torch.where(applies, grad, 0.0) * args.grad_scale
        new_param, new_slots = fused.apply(grad, param, dict(zip(fused.slot_names, slots)), args.coefficients)
        chosen = [torch.where(applies, new, old) for new, old in zip([new_param, *new_slots.values()], [param, *slots])]
        return [torch.view_as_complex(tensor.contiguous()) for tensor in chosen] if self.group.is_complex else chosen


def repacked(flat_buffers: FlatBuffers) -> FlatBuffers:
    """Pack the results of a leaf-by-leaf update again, unless a transform is tracking them."""
    return {key: each if is_transformed() else each.packed() for key, each in flat_buffers.items() if key != HALF}
