"""The backend inside a `jit=True` trace: the packed kernels, out of place, over all of a group's rows at once."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._base.tensors import widest
from .._state.flat_buffer import FlatBuffer
from .._state.flat_group import FlatGroup
from .._state.slots import HALF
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
            old: list[Any] = [flat_buffers[key].flat for key in keys]
            written = keys + [HALF] * bool(group.half)
            new = {key: self.rows.new_empty(group.shape, dtype=group.slot_spec(key).dtype) for key in written}
            kernel = UpdateKernel.of(group, table.layout, in_place=False)
            kernel(table.values, torch.cat(group.row_leaves), self.rows, *old, *new.values())
            return flat_buffers | {key: FlatBuffer(group, flat) for key, flat in new.items()}

        return write
