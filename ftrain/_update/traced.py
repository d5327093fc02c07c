"""The backend inside a `jit=True` trace: the packed kernels, out of place, over all of a group's rows at once."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from .._base.tensors import widest
from .._state.flat_buffer import FlatBuffer
from .._state.flat_group import FlatGroup
from .backend import FlatBuffers, reciprocal, sum_by_leaf
from .kernels import SumSquaresKernel, UpdateKernel
from .table import ScalarTable


class TracedUpdate:
    def __init__(self, group: FlatGroup, grads: Sequence[Tensor | None]) -> None:
        self.group, self.grads = group, grads

    @cached_property
    def rows(self) -> Tensor:
        group = self.group
        is_half = group.half and all(grad is None or grad.dtype == group.half for grad in self.grads)
        return group.joined(self.grads, group.half if group.half and is_half else group.dtype)

    def sum_squares(self, scale: Tensor) -> Tensor:
        self.sums = sums = self.rows.new_empty(self.group.shape[0], dtype=self.group.dtype)
        SumSquaresKernel()(reciprocal(scale, self.group.dtype), self.rows, sums)
        return sums.sum(dtype=widest(self.group.device))

    def leaf_squares(self) -> Tensor:
        return sum_by_leaf(self.group, self.sums)

    def prepare(self, flat_buffers: FlatBuffers, table: ScalarTable) -> Callable[[], FlatBuffers]:
        group, keys = self.group, table.layout.keys

        def write() -> FlatBuffers:
            old = [part for key in keys for part in flat_buffers[key].parts]
            new = {key: flat_buffers[key].with_parts([*map(torch.empty_like, flat_buffers[key].parts)]) for key in keys}
            new |= {key: FlatBuffer(group, torch.empty_like(old[0], dtype=group.half)) for key in group.half_keys}
            targets = [part for flat_buffer in new.values() for part in flat_buffer.parts]
            kernel = UpdateKernel.of(group, table.layout, in_place=False)
            row_inputs = kernel.row_inputs(group, table)
            kernel(table.values, torch.cat(group.row_leaves), self.rows, *row_inputs, *old, *targets)
            return flat_buffers | new

        return write
