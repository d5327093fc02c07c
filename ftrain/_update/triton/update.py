"""The Triton update backend: one launch per pass over a group, reading the gradients without copying them."""

import functools
import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._state.flat_group import FlatGroup
from ..._state.slots import HALF
from ...optim._optimizers.adam import adam, adamw
from ..backend import FlatBuffers, sum_by_leaf
from ..operands import old_and_new
from ..table import ScalarTable, TableLayout
from .tables import Sources, tiles_of

COEFFICIENTS = ("intake1", "intake2", "beta2", "step_size", "correction", "eps", "decay")
"""Adam's coefficients, in the order in which the kernel reads them."""

OPTIONS = {
    "squares": {"num_warps": 4, "enable_fp_fusion": True},
    "adam": {"num_warps": 8, "enable_fp_fusion": True},
}
"""Launch options. They are not autotuned, since they affect rounding, which must be the same in every run."""


def serves(group: FlatGroup) -> bool:
    """Whether the kernels support `group`: real float32 master weights, on a GPU or in Triton's interpreter."""
    wanted = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
    return group.device_type == wanted and group.dtype == torch.float32 and not group.is_complex and _is_installed()


def implements(layout: TableLayout) -> bool:
    """Whether the table is for Adam or AdamW alone. Subclasses are excluded, since they may change the maths."""
    rules = [rule for fused, _ in layout.columns for rule in fused.rules]
    is_adam = (
        len(rules) == 1 and isinstance(rule := rules[0], adam) and type(rule) in (adam, adamw) and not rule.amsgrad
    )
    return is_adam and layout.columns[0][1] == (COEFFICIENTS,)


@functools.cache
def _is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


class TritonUpdate:
    """Updates one group. `sum_squares` works for any chain, and `prepare` only for tables that pass `implements`."""

    def __init__(self, group: FlatGroup, grads: Sequence[Tensor | None], in_place: bool) -> None:
        self.group, self.in_place = group, in_place
        self.tiles, self.sources = tiles_of(group), Sources(group, grads)

    def sum_squares(self, unscale: Tensor) -> Tensor:
        self.sums = sums = torch.empty(self.tiles.tile_leaves.shape, dtype=torch.float64, device=self.group.device)
        self._launch("squares", unscale, sums)
        return sums.sum()

    def leaf_squares(self) -> Tensor:
        return sum_by_leaf(self.group, self.sums, self.tiles.tile_leaves)

    def prepare(self, flat_buffers: FlatBuffers, table: ScalarTable) -> Callable[[], FlatBuffers]:
        rule: Any = table.layout.columns[0][0].rules[0]
        old, new = old_and_new(self.group, flat_buffers, table.layout.keys, self.in_place)
        buffers = [flat_buffer.flat for flat_buffer in (*old.values(), *new.values())] + [None] * (HALF not in new)
        write_all = not self.in_place or new.get(HALF) is not flat_buffers.get(HALF)

        def write() -> FlatBuffers:
            variant = {"DECOUPLED": bool(rule.decoupled_weight_decay), "MAXIMIZE": bool(rule.maximize)}
            self._launch("adam", table.values, *buffers, int(write_all), **variant)
            return flat_buffers | new

        return write

    def _launch(self, name: str, *arguments: Any, **variant: bool) -> None:
        from . import kernels as triton_kernels

        device = self.group.device
        if (device.type == "cpu") != triton_kernels.INTERPRETED:  # the kernels would mix host and GPU addresses
            raise RuntimeError("TRITON_INTERPRET has changed since Triton was imported")
        if programs := self.tiles.tile_leaves.shape[0]:
            kernel = getattr(triton_kernels, name)[(programs,)]
            with torch.cuda.device(-1 if device.type == "cpu" else device.index):  # Triton uses the current device
                kernel(*self.tiles, self.sources.table, *arguments, **variant, **OPTIONS[name])
