"""The packed update inside a trace: out of place, over all of a group's rows at once."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._base.tensors import widest
from .._state.flat_buffer import FlatBuffer
from .._state.flat_group import FlatGroup
from .._state.packed import HALF, WEIGHTS
from .backend import FlatBuffers, UpdateArgs
from .kernels import SumSquaresKernel, UpdateKernel
from .operands import scalar_table


class TracedUpdate:
    def __init__(self, group: FlatGroup, grads: Sequence[Tensor | None]) -> None:
        self.group, self.grads = group, grads
        self.row_leaves = group.row_leaves  # a cache, which the rehearsal fills since a trace must not

    @cached_property
    def rows(self) -> Tensor:
        group = self.group
        is_half = group.half and all(grad is None or grad.dtype == group.half for grad in self.grads)
        return group.joined(self.grads, group.half if group.half and is_half else group.dtype)

    def squares(self, unscale: Tensor) -> Tensor:
        sums = self.rows.new_empty(self.group.shape[0], dtype=self.group.dtype)
        SumSquaresKernel()(unscale.to(self.group.dtype), self.rows, sums)
        return sums.sum(dtype=widest(self.group.device))

    def prepare(self, flat_buffers: FlatBuffers, update_args: Sequence[UpdateArgs]) -> Callable[[], FlatBuffers]:
        group = self.group

        def write() -> FlatBuffers:
            table = scalar_table(group, update_args)
            kernel = UpdateKernel(
                tuple((args.fused, tuple(map(tuple, args.coefficients))) for args in update_args), False
            )
            keys = [WEIGHTS, *((args.name, slot) for args in update_args for slot in args.fused.slot_names)]
            new = {key: self.rows.new_empty(group.shape, dtype=group.dtype) for key in keys}
            new |= {HALF: self.rows.new_empty(group.shape, dtype=group.half)} if group.half else {}
            old: list[Any] = [flat_buffers[key].flat for key in keys]
            kernel(table, torch.cat(self.row_leaves), self.rows, *old, *new.values())
            return flat_buffers | {key: FlatBuffer(group, flat) for key, flat in new.items()}

        return write
