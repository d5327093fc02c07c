"""The values of a state, as the step works on them."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _torch
from .._loss_scale import ScaleState
from .column import Column
from .group import Group
from .layout import Layout, LossKey

Key: TypeAlias = tuple[str, str]
"""A partition and one of its slots, or one of the two below."""
WEIGHTS: Key = ("", "weights")
HALF: Key = ("", "half")
"""The low-precision copy. It is a cache, and may be missing."""


@dataclass(frozen=True)
class Contents:
    """Only columns are ever overwritten. The other tensors pass from state to state, and the user gets copies."""

    layout: Layout
    devices: tuple[torch.device, ...]
    """Of each leaf."""
    columns: dict[Group, dict[Key, Column]]
    scalars: dict[Group, dict[Key, Tensor]]
    """Vectors with a number for each leaf of the group, such as its applied updates."""
    loose: dict[str, dict[str, Any]]
    """By slot and path: the state of each partition that is not packed."""
    counts: dict[str, Tensor]
    frozen: dict[int, Tensor]
    buffers: dict[str, Tensor]
    scales: dict[LossKey, ScaleState]
    calls: int | Tensor
    """Like `seed`, a host integer unless a transform wraps it."""
    seed: int | Tensor

    @property
    def home(self) -> torch.device:
        """Where the scalars are."""
        return next(iter(self.columns)).device

    def but(self, **fields: Any) -> "Contents":
        """`dataclasses.replace`, without its checks, which a small step would feel."""
        return Contents(**vars(self) | fields)

    def weights(self, *, low_precision: bool = False) -> list[Tensor]:
        """Every leaf, by number. These are the state's own tensors: don't write to them, or hand them out."""
        found: list[Any] = [None] * len(self.devices)
        for i, tensor in self.frozen.items():
            found[i] = tensor
        for group, columns in self.columns.items():
            column = columns[WEIGHTS]
            if low_precision and group.half:
                column = columns.get(HALF) or _cast(column, group.half)
            for i, tensor in zip(group.numbers, column.leaves):
                found[i] = tensor
        return found

    def separated(self, source: "Contents", *, spent: bool = False) -> "Contents":
        """These contents, fit to be a new state's though they came from `source`, which lives on unless `spent`."""
        columns: dict[Group, dict[Key, Column]] = {}
        for group, own in self.columns.items():
            columns[group] = {key: column.copy() if column.lent else column for key, column in own.items()}
            for key, column in () if spent else source.columns.get(group, {}).items():
                if columns[group].get(key) is column:
                    column.shared = True
        return self.but(columns=columns)


def _cast(weights: Column, dtype: torch.dtype) -> Column:
    if weights.flat is None or _torch.transform_level():
        return Column(weights.group, [leaf.to(dtype) for leaf in weights.leaves])
    return Column(weights.group, weights.flat.to(dtype))
