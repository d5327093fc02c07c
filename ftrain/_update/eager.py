"""Shortcuts for the uncompiled kernels on a CPU, where the scalars can be read and each operation's overhead counts."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .kernels import UpdateKernel
from .table import read_row


def sum_squares(rows: Tensor, unscale: Tensor, dtype: torch.dtype) -> Tensor:
    """`SumSquaresKernel` and the sum of its rows, for a group that is small enough to take at once."""
    rows = rows if rows.dtype == dtype else rows.to(dtype)
    if (factor := unscale.item()) != 1:
        rows = rows * factor
    return (rows * rows).sum(1).sum(dtype=torch.float64)


def specialized(kernel: UpdateKernel, table: Tensor) -> Callable[..., None]:
    """`kernel` for this one table. Uncompiled, its masks and broadcasts would cost more than its maths.

    A column that is the same for every leaf becomes a 0-d tensor, and if every leaf is updated, nothing is masked.
    """
    values = table.numpy()
    varying = np.flatnonzero((values != values[0]).any(0)).tolist()
    masked = not all(args.apply_mask for args in read_row(kernel.columns, values.min(0).tolist()))
    first_row = table[0].unbind()

    def run(table: Tensor, row_leaves: Tensor, *tensors: Tensor) -> None:
        row = list(first_row)
        for k in varying:
            row[k] = table[:, k : k + 1].index_select(0, row_leaves)
        kernel.apply(read_row(kernel.columns, row), masked, table.dtype, *tensors)

    return run
