"""The uncompiled kernels on a CPU, where the scalars can be read, and where each operation's overhead counts."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.tensors import address
from .._state.flat_buffer import FlatBuffer
from .._state.flat_group import FlatGroup
from .._state.packed import half_copy
from .._state.slots import BLOCK, HALF, WEIGHTS
from .backend import FlatBuffers, sum_by_leaf
from .gather import GradientRows
from .kernels import UpdateKernel
from .operands import old_and_new
from .table import ScalarTable, UpdateArgs, read_row

SLICE_ROWS = (1 << 17) // BLOCK
"""Uncompiled kernels take this many rows at a time, which keeps their temporaries in the cache."""


class SmallUpdate:
    """The update of a wide group that is a single slice."""

    def __init__(self, group: FlatGroup, grads: Sequence[Tensor | None], in_place: bool) -> None:
        self.group, self.rows, self.in_place = group, GradientRows(group, grads), in_place

    @staticmethod
    def serves(group: FlatGroup) -> bool:
        is_one_slice = len(group.chunks) == 1 and 0 < group.shape[0] <= SLICE_ROWS
        return is_one_slice and group.device_type == "cpu" and not group.narrow

    def sum_squares(self, scale: Tensor) -> Tensor:
        rows = self.rows.first if self.rows.dtype == self.group.dtype else self.rows.first.to(self.group.dtype)
        if (factor := 1 / scale.item()) != 1:
            rows = rows * factor
        self.sums = torch.linalg.vecdot(rows, rows)
        return self.sums.sum(dtype=torch.float64)

    def leaf_squares(self) -> Tensor:
        return sum_by_leaf(self.group, self.sums)

    def prepare(self, flat_buffers: FlatBuffers, table: ScalarTable) -> Callable[[], FlatBuffers]:
        """The rules run here, so all that is left for later is to copy their results into a donated state."""
        group, keys = self.group, table.layout.keys
        kernel = UpdateKernel.of(group, table.layout, self.in_place)
        old: list[Any] = [flat_buffers[key].packed().flat for key in keys]
        chains, masked = _read_table(kernel, table.values, group.row_leaves[0])
        results = kernel.compute(chains, masked, group.dtype, self.rows.first, old)
        self.rows.release()
        if not self.in_place and _are_new_buffers(results, old):
            new = {key: FlatBuffer(group, result) for key, result in zip(keys, results)}
            if group.half:
                new[HALF] = half_copy(new[WEIGHTS])
            return lambda: flat_buffers | new
        results = _unshared(results, old) if self.in_place else results
        _, new = old_and_new(group, flat_buffers, keys, self.in_place)
        targets: list[Any] = [flat_buffer.flat for flat_buffer in new.values()]

        def write() -> FlatBuffers:
            kernel.write(results, targets if self.in_place else [*old, *targets])
            return flat_buffers | new

        return write


def specialized(kernel: UpdateKernel) -> Callable[..., None]:
    """`kernel`, for a table that the host can read."""

    def run(table: Tensor, row_leaves: Tensor, grad: Tensor, *tensors: Tensor) -> None:
        chains, masked = _read_table(kernel, table, row_leaves)
        results = kernel.compute(chains, masked, table.dtype, grad, tensors)
        kernel.write(_unshared(results, tensors) if kernel.in_place else results, tensors)

    return run


def _read_table(kernel: UpdateKernel, table: Tensor, row_leaves: Tensor) -> tuple[list[UpdateArgs], bool]:
    """The chains' scalars for some rows, and whether any leaf must be masked.

    Uncompiled, masks and broadcasts cost more than the maths, so a column that is the same for all leaves is 0-d.
    """
    values, row = table.numpy(), list(table[0].unbind())
    data, width = values.tobytes(), len(row) * values.itemsize
    is_uniform = data == data[:width] * len(values)
    for k in () if is_uniform else np.flatnonzero((values != values[0]).any(0)).tolist():
        row[k] = table[:, k : k + 1].index_select(0, row_leaves)
    chains = read_row(kernel.columns, row)
    return chains, not all(args.apply_mask.ndim == 0 and args.apply_mask.item() for args in chains)


def _unshared(results: list[Tensor], targets: Sequence[Tensor]) -> list[Tensor]:
    """A rule may give an argument as a new slot, such as the old weights. Copy it before it is overwritten."""
    addresses = set(map(address, targets))
    return [result.clone() if address(result) in addresses else result for result in results]


def _are_new_buffers(results: list[Tensor], old: list[Tensor]) -> bool:
    """Whether each result is a whole tensor of its own. A rule may pass an argument on, or give one tensor twice."""
    return (
        len({*map(Tensor.data_ptr, results), *map(Tensor.data_ptr, old)}) == 2 * len(old)
        and set(map(_geometry, results)) == {_geometry(old[0])}
        and all(map(Tensor.is_contiguous, results))
        and not any(map(Tensor.storage_offset, results))
    )


_geometry = operator.attrgetter("shape", "dtype", "requires_grad")
