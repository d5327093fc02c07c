"""The update through the Triton kernels: one launch for each pass over a group, and no copy of its gradients."""

import functools
import importlib.util
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._state.contents import HALF
from .._state.group import Group
from ..optim._adam import adam, adamw
from .job import Columns, Turn
from .operands import old_and_new, scalar_table
from .triton_tables import Sources, tiles_of

COEFFICIENTS = ("intake1", "intake2", "beta2", "step_size", "correction", "eps", "decay")
"""Adam's, in the order in which the kernel reads them."""

OPTIONS = {
    "squares": {"num_warps": 4, "enable_fp_fusion": True},
    "adam": {"num_warps": 8, "enable_fp_fusion": True},
}
"""Fixed, not tuned by timing: they decide the rounding, which must be the same in every run."""


def serves(group: Group) -> bool:
    """Whether the kernels are meant for this group: real float32 masters on a GPU, or in Triton's interpreter."""
    wanted = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
    return group.device.type == wanted and group.dtype == torch.float32 and not group.is_complex and _is_installed()


def implements(turns: Sequence[Turn]) -> bool:
    """Whether the turns are Adam or AdamW alone. A subclass may have other maths."""
    rules = [rule for turn in turns for rule in turn.maths.rules]
    return len(rules) == 1 and isinstance(rule := rules[0], adam) and type(rule) in (adam, adamw) and not rule.amsgrad


@functools.cache
def _is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


class TritonJob:
    """`squares` serves any chain. `prepare` takes only turns that the kernel `implements`."""

    def __init__(self, group: Group, grads: Sequence[Tensor | None], in_place: bool) -> None:
        self.group, self.in_place = group, in_place
        self.tiles, self.sources = tiles_of(group), Sources(group, grads)

    def squares(self, unscale: Tensor) -> Tensor:
        sums = torch.empty(self.tiles.tile_leaves.shape, dtype=torch.float64, device=self.group.device)
        self._launch("squares", unscale, sums)
        return sums.sum()

    def prepare(self, columns: Columns, turns: Sequence[Turn]) -> Callable[[], Columns]:
        (turn,) = turns
        rule: Any = turn.maths.rules[0]
        ordered = {name: turn.coefficients[0][name] for name in COEFFICIENTS}
        scalars = scalar_table(self.group, [replace(turn, coefficients=[ordered])])
        old, new = old_and_new(self.group, columns, turns, self.in_place)
        buffers = [column.flat for column in (*old.values(), *new.values())] + [None] * (HALF not in new)
        write_all = not self.in_place or new.get(HALF) is not columns.get(HALF)

        def write() -> Columns:
            variant = {"DECOUPLED": bool(rule.decoupled_weight_decay), "MAXIMIZE": bool(rule.maximize)}
            self._launch("adam", scalars, *buffers, int(write_all), **variant)
            return columns | new

        return write

    def _launch(self, name: str, *arguments: Any, **variant: bool) -> None:
        from . import triton_kernels  # imports Triton

        device = self.group.device
        if (device.type == "cpu") != triton_kernels.INTERPRETED:  # they would read addresses of another memory
            raise RuntimeError("TRITON_INTERPRET has changed since Triton was imported")
        if programs := self.tiles.tile_leaves.shape[0]:
            kernel = getattr(triton_kernels, name)[(programs,)]
            with torch.cuda.device(-1 if device.type == "cpu" else device.index):  # Triton uses the current device
                kernel(*self.tiles, self.sources.table, *arguments, **variant, **OPTIONS[name])
