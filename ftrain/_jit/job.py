"""The packed update inside a trace: out of place, over all of a group's rows at once."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._state.column import Column
from .._state.contents import HALF, WEIGHTS
from .._state.group import Group
from .._tensors import widest
from .._update.job import Columns, Turn
from .._update.kernels import Advance, Squares
from .._update.operands import scalar_table


class TracedJob:
    def __init__(self, group: Group, grads: Sequence[Tensor | None]) -> None:
        self.group, self.grads = group, grads
        self.row_leaves = group.row_leaves  # a cache, which the rehearsal fills since a trace must not

    @cached_property
    def rows(self) -> Tensor:
        group = self.group
        is_half = group.half and all(grad is None or grad.dtype == group.half for grad in self.grads)
        return group.joined(self.grads, group.half if group.half and is_half else group.dtype)

    def squares(self, unscale: Tensor) -> Tensor:
        sums = self.rows.new_empty(self.group.shape[0], dtype=self.group.dtype)
        Squares()(unscale.to(self.group.dtype), self.rows, sums)
        return sums.sum(dtype=widest(self.group.device))

    def prepare(self, columns: Columns, turns: Sequence[Turn]) -> Callable[[], Columns]:
        group = self.group

        def write() -> Columns:
            table = scalar_table(group, turns)
            kernel = Advance(tuple((turn.maths, tuple(map(tuple, turn.coefficients))) for turn in turns), False)
            keys = [WEIGHTS, *((turn.name, slot) for turn in turns for slot in turn.maths.slot_names)]
            new = {key: self.rows.new_empty(group.shape, dtype=group.dtype) for key in keys}
            new |= {HALF: self.rows.new_empty(group.shape, dtype=group.half)} if group.half else {}
            old: list[Any] = [columns[key].flat for key in keys]
            kernel(table, torch.cat(self.row_leaves), self.rows, *old, *new.values())
            return columns | {key: Column(group, flat) for key, flat in new.items()}

        return write
