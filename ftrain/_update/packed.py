"""The update over packed buffers: two passes over the data, whatever the number of leaves."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor

from .._messages import warn
from .._state.column import Column
from .._state.contents import HALF, WEIGHTS
from .._state.group import BLOCK, Group
from .._tensors import is_readable, send, widest
from .compiler import Kernel, compiled
from .gather import Rows
from .job import Columns, Turn
from .kernels import Advance, Squares

WORTH_COMPILING = {"cpu": 1 << 21, "cuda": 1 << 20, "xpu": 1 << 20}
"""The trained values from which `jit="auto"` compiles. Below that, seconds of compiling save under a millisecond."""

_EAGER_ROWS = {"cpu": (1 << 17) // BLOCK, "other": (1 << 24) // BLOCK}
"""Eager kernels take this many rows at a time, which bounds their temporaries, and on a CPU keeps them in cache."""
_COMPILED_ROWS = (1 << 30) // BLOCK
"""Compiled ones may index with 32 bits."""


class PackedEngine:
    """One step's packed updates. It remembers what it did only to report that, and to warn once."""

    def __init__(self, jit: Literal[False, "update", "auto"], donate: bool) -> None:
        self.jit, self.donate = jit, donate
        self.failure: str | None = None
        self.last_compiled: bool | None = None

    def __str__(self) -> str:
        if self.failure:
            return f"eager, because compiling failed ({self.failure})"
        if self.jit != "auto":
            return f"{'compiled' if self.jit else 'eager'}, as asked"
        return {
            None: "compiled if the model is large enough to repay that",
            True: "compiled, because the model is large enough to repay that",
            False: "eager, because compiling would not pay at this size on this device",
        }[self.last_compiled]

    def job(self, group: Group, grads: Sequence[Tensor | None], values: int) -> "PackedJob":
        """`values` is the size of all that the state trains."""
        is_large = values >= WORTH_COMPILING.get(group.device.type, math.inf)
        self.last_compiled = compiles = is_large if self.jit == "auto" else bool(self.jit)
        return PackedJob(self, group, grads, compiles)

    def runner(self, kernel: Kernel, like: Sequence[Tensor], compiles: bool) -> Callable[..., None]:
        """A function that runs the kernel on tensors like these, of any number of rows."""
        if compiles and self.failure is None:
            try:
                return _in_chunks(compiled(kernel, like), _COMPILED_ROWS)
            except Exception as error:
                self.failure = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
                warn(
                    f"The update could not be compiled ({self.failure}). It runs eagerly instead, with the same "
                    "results. For full speed install a C++ compiler (on a GPU, Triton). jit=False silences this."
                )
        if isinstance(kernel, Advance) and is_readable(like[0]) and _all_step_alike(kernel, like[0]):
            kernel = replace(kernel, alike=True)  # eagerly, the masks and the broadcasts cost more than the maths
        return _in_chunks(kernel, _EAGER_ROWS["cpu" if like[0].device.type == "cpu" else "other"])


class PackedJob:
    def __init__(self, engine: PackedEngine, group: Group, grads: Sequence[Tensor | None], compiles: bool) -> None:
        self.engine, self.group, self.compiles = engine, group, compiles
        self.rows = Rows(group, grads)

    def squares(self, unscale: Tensor) -> Tensor:
        group = self.group
        unscale = unscale.to(group.dtype)
        sums = torch.empty(group.shape[0], dtype=group.dtype, device=group.device)
        run = self.engine.runner(Squares(), [unscale, self.rows[0], sums], self.compiles)
        for k, out in enumerate(sums.split(group.window_rows)):
            run(unscale, self.rows[k], out)
        return sums.sum(dtype=widest(group.device))

    def prepare(self, columns: Columns, turns: Sequence[Turn]) -> Callable[[], Columns]:
        group, in_place = self.group, self.engine.donate
        scalars = [
            value
            for turn in turns
            for value in (turn.go, turn.gain, *(v for c in turn.coefficients for v in c.values()))
        ]
        table = send(torch.stack(torch.broadcast_tensors(*scalars), 1).to(group.dtype), group.device)
        kernel = Advance(tuple((turn.maths, tuple(map(tuple, turn.coefficients))) for turn in turns), in_place)

        def fresh(dtype: torch.dtype) -> Column:
            return Column(group, group.pool.empty(group.shape, dtype, group.device, keep=len(columns) + 1))

        def is_own(column: Column) -> bool:
            return column.flat is not None and not (in_place and column.shared)

        keys = [WEIGHTS, *((turn.name, slot) for turn in turns for slot in turn.maths.slot_names)]
        old = {key: columns[key] if is_own(columns[key]) else columns[key].copy() for key in keys}
        new = {key: column.overwritten() if in_place else fresh(group.dtype) for key, column in old.items()}
        operands = [*old.values(), *(() if in_place else new.values())]
        if group.half:
            reusable = in_place and HALF in columns and is_own(columns[HALF])
            new[HALF] = columns[HALF] if reusable else fresh(group.half)
            operands.append(new[HALF])
        windows = list(zip(*(column.windows for column in operands)))
        run = self.engine.runner(kernel, [table, group.row_leaves[0], self.rows[0], *windows[0]], self.compiles)

        def write() -> Columns:
            for k, tensors in enumerate(windows):
                run(table, group.row_leaves[k], self.rows[k], *tensors)
            self.rows.release()
            return columns | new

        return write


def _all_step_alike(kernel: Advance, table: Tensor) -> bool:
    first = table[0].tolist()
    gos = accumulate((2 + sum(map(len, names)) for _, names in kernel.turns[:-1]), initial=0)
    return all(first[column] for column in gos) and torch.equal(table, table[0].expand_as(table))


def _in_chunks(kernel: Callable[..., None], most: int) -> Callable[..., None]:
    def run(scalars: Tensor, *tensors: Tensor) -> None:
        if tensors[0].shape[0] > most:
            for chunk in zip(*(tensor.split(most) for tensor in tensors)):
                kernel(scalars, *chunk)
        elif tensors[0].shape[0]:
            kernel(scalars, *tensors)

    return run
