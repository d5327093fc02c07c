"""The values of a state, as the step works on them."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._base.modes import is_transformed
from .flat_buffer import FlatBuffer
from .flat_group import FlatGroup
from .layout import Layout, LossKey
from .loss_scale import ScaleState

Key: TypeAlias = tuple[str, str]
"""A partition and one of its slots, or one of the two below."""
WEIGHTS: Key = ("", "weights")
HALF: Key = ("", "half")
"""The low-precision copy. It is a cache, and may be missing."""


@dataclass(frozen=True)
class PackedState:
    """Only columns are ever overwritten. The other tensors pass from state to state, and the user gets copies."""

    layout: Layout
    devices: tuple[torch.device, ...]
    """Of each leaf."""
    flat_buffers: dict[FlatGroup, dict[Key, FlatBuffer]]
    scalars: dict[FlatGroup, dict[Key, Tensor]]
    """Vectors with a number for each leaf of the group, such as its applied updates."""
    unpacked_slots: dict[str, dict[str, Any]]
    """By slot and path: the state of each partition that is not packed."""
    counts: dict[str, Tensor]
    frozen: dict[int, Tensor]
    buffers: dict[str, Tensor]
    scales: dict[LossKey, ScaleState]
    calls: int | Tensor
    """Like `seed`, a host integer unless a transform wraps it."""
    seed: int | Tensor

    @property
    def scalar_device(self) -> torch.device:
        """Where the scalars are."""
        return next(iter(self.flat_buffers)).device

    def replace(self, **fields: Any) -> "PackedState":
        """`dataclasses.replace`, without its checks, which a small step would feel."""
        return PackedState(**vars(self) | fields)

    def weights(self, *, low_precision: bool = False) -> list[Tensor]:
        """Every leaf, by number. These are the state's own tensors: don't write to them, or hand them out."""
        found: list[Any] = [None] * len(self.devices)
        for i, tensor in self.frozen.items():
            found[i] = tensor
        for group, flat_buffers in self.flat_buffers.items():
            flat_buffer = flat_buffers[WEIGHTS]
            if low_precision and group.half:
                flat_buffer = flat_buffers.get(HALF) or _cast(flat_buffer, group.half)
            for i, tensor in zip(group.leaf_ids, flat_buffer.leaves):
                found[i] = tensor
        return found

    def safe_to_return(self, source: "PackedState", *, spent: bool = False) -> "PackedState":
        """These contents, fit to be a new state's though they came from `source`, which lives on unless `spent`."""
        flat_buffers: dict[FlatGroup, dict[Key, FlatBuffer]] = {}
        for group, own in self.flat_buffers.items():
            flat_buffers[group] = {
                key: flat_buffer.copy() if flat_buffer.exposed else flat_buffer for key, flat_buffer in own.items()
            }
            for key, flat_buffer in () if spent else source.flat_buffers.get(group, {}).items():
                if flat_buffers[group].get(key) is flat_buffer:
                    flat_buffer.shared = True
        return self.replace(flat_buffers=flat_buffers)


def _cast(weights: FlatBuffer, dtype: torch.dtype) -> FlatBuffer:
    if weights.flat is None or is_transformed():
        return FlatBuffer(weights.group, [leaf.to(dtype) for leaf in weights.leaves])
    return FlatBuffer(weights.group, weights.flat.to(dtype))
