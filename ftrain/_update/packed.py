"""The update over packed buffers: two passes over the data, whatever the number of leaves."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor

from .._base.errors import first_line, listing, warn
from .._base.tensors import is_readable, widest
from .._optim_core.fused_chain import FusedChain
from .._state.flat_group import BLOCK, FlatGroup
from .backend import FlatBuffers, UpdateArgs
from .compiler import Kernel, compiled
from .gather import Rows
from .kernels import SumSquaresKernel, UpdateKernel
from .operands import old_and_new, scalar_table
from .triton import check as triton_check
from .triton.tables import are_plain
from .triton.update import TritonUpdate, implements, serves

WORTH_COMPILING = {"cpu": 1 << 21, "cuda": 1 << 20, "xpu": 1 << 20}
"""The trained values from which `jit="auto"` compiles. Below that, seconds of compiling save under a millisecond."""

_EAGER_ROWS = {"cpu": (1 << 17) // BLOCK, "other": (1 << 24) // BLOCK}
"""Eager kernels take this many rows at a time, which bounds their temporaries, and on a CPU keeps them in cache."""
_COMPILED_ROWS = (1 << 30) // BLOCK
"""Compiled ones may index with 32 bits."""


class PackedBackend:
    """One step's packed updates. It remembers what it did only to report that, and to warn once."""

    def __init__(self, jit: Literal[False, "update", "auto"], donate: bool) -> None:
        self.jit, self.donate = jit, donate
        self.failure: str | None = None
        self.triton_failure: str | None = None
        self.last_compiled: bool | None = None
        self.by_triton: dict[tuple[object, ...], bool] = {}
        """For each kind of group, whether its last second pass was the Triton kernel."""

    def __str__(self) -> str:
        fused = {name: None for (name, *_), is_fused in self.by_triton.items() if is_fused}
        if fused and all(self.by_triton.values()):
            return "the Triton kernel"
        path = f"the Triton kernel in {listing(fused)}; elsewhere {self._path()}" if fused else self._path()
        return f"{path}; a Triton kernel failed its check ({self.triton_failure})" if self.triton_failure else path

    def _path(self) -> str:
        if self.failure:
            return f"eager, because compiling failed ({self.failure})"
        if self.jit != "auto":
            return f"{'compiled' if self.jit else 'eager'}, as asked"
        return {
            None: "compiled if the model is large enough to repay that",
            True: "compiled, because the model is large enough to repay that",
            False: "eager, because compiling would not pay at this size on this device",
        }[self.last_compiled]

    def job(self, group: FlatGroup, grads: Sequence[Tensor | None], values: int) -> "PackedUpdate":
        """`values` is the size of all that the state trains."""
        is_large = values >= WORTH_COMPILING.get(group.device.type, math.inf)
        self.last_compiled = compiles = is_large if self.jit == "auto" else bool(self.jit)
        return PackedUpdate(self, group, grads, compiles)

    def trusts(self, device: torch.device, half: torch.dtype | None = None, fused: FusedChain | None = None) -> bool:
        """Whether the Triton kernel for `fused`, or with None that of the norm, has passed its check."""
        failure = triton_check.failure(device, half, fused)
        if failure and not self.triton_failure:
            self.triton_failure = failure
            warn(
                f"ftrain's Triton kernel failed its check on {device} ({failure}). The general update runs instead, "
                "with the same results. For full speed install the Triton that this torch requires, and a C compiler. "
                "jit=False silences this."
            )
        return failure is None

    def runner(self, kernel: Kernel, like: Sequence[Tensor], compiles: bool) -> Callable[..., None]:
        """A function that runs the kernel on tensors like these, of any number of rows."""
        if compiles and self.failure is None:
            try:
                return _in_chunks(compiled(kernel, like), _COMPILED_ROWS)
            except Exception as error:
                self.failure = first_line(error)
                warn(
                    f"The update could not be compiled ({self.failure}). It runs eagerly instead, with the same "
                    "results. For full speed install a C++ compiler (on a GPU, Triton). jit=False silences this."
                )
        if isinstance(kernel, UpdateKernel) and is_readable(like[0]) and _all_step_alike(kernel, like[0]):
            kernel = replace(kernel, alike=True)  # eagerly, the masks and the broadcasts cost more than the maths
        return _in_chunks(kernel, _EAGER_ROWS["cpu" if like[0].device.type == "cpu" else "other"])


class PackedUpdate:
    """Each pass goes through its Triton kernel if there is one that works, and otherwise over gathered rows."""

    def __init__(self, engine: PackedBackend, group: FlatGroup, grads: Sequence[Tensor | None], compiles: bool) -> None:
        self.engine, self.group, self.grads, self.compiles = engine, group, grads, compiles
        may_fuse = engine.jit is not False and serves(group) and are_plain(grads) and engine.trusts(group.device)
        self.triton = TritonUpdate(group, grads, engine.donate) if may_fuse else None

    @cached_property
    def rows(self) -> Rows:
        return Rows(self.group, self.grads)

    def squares(self, unscale: Tensor) -> Tensor:
        if self.triton:
            return self.triton.squares(unscale)
        group = self.group
        unscale = unscale.to(group.dtype)
        sums = torch.empty(group.shape[0], dtype=group.dtype, device=group.device)
        run = self.engine.runner(SumSquaresKernel(), [unscale, self.rows[0], sums], self.compiles)
        for k, out in enumerate(sums.split(group.chunk_rows)):
            run(unscale, self.rows[k], out)
        return sums.sum(dtype=widest(group.device))

    def prepare(self, flat_buffers: FlatBuffers, update_args: Sequence[UpdateArgs]) -> Callable[[], FlatBuffers]:
        group, in_place = self.group, self.engine.donate
        kind = (*group.partitions, group.dtype, group.half, group.is_complex)
        if (
            self.triton
            and implements(update_args)
            and self.engine.trusts(group.device, group.half, update_args[0].fused)
        ):
            self.engine.by_triton[kind] = True
            return self.triton.prepare(flat_buffers, update_args)
        self.engine.by_triton[kind], self.triton = False, None
        table = scalar_table(group, update_args)
        kernel = UpdateKernel(
            tuple((args.fused, tuple(map(tuple, args.coefficients))) for args in update_args), in_place
        )
        old, new = old_and_new(group, flat_buffers, update_args, in_place)
        operands = new.values() if in_place else (*old.values(), *new.values())
        chunks = list(zip(*(column.chunks for column in operands)))
        run = self.engine.runner(kernel, [table, group.row_leaves[0], self.rows[0], *chunks[0]], self.compiles)

        def write() -> FlatBuffers:
            for k, tensors in enumerate(chunks):
                run(table, group.row_leaves[k], self.rows[k], *tensors)
            self.rows.release()
            return flat_buffers | new

        return write


def _all_step_alike(kernel: UpdateKernel, table: Tensor) -> bool:
    first = table[0].tolist()
    gos = accumulate((2 + sum(map(len, names)) for _, names in kernel.update_args[:-1]), initial=0)
    return all(first[column] for column in gos) and torch.equal(table, table[0].expand_as(table))


def _in_chunks(kernel: Callable[..., None], most: int) -> Callable[..., None]:
    def run(scalars: Tensor, *tensors: Tensor) -> None:
        if tensors[0].shape[0] > most:
            for chunk in zip(*(tensor.split(most) for tensor in tensors)):
                kernel(scalars, *chunk)
        elif tensors[0].shape[0]:
            kernel(scalars, *tensors)

    return run
