"""`PackedState`: what is inside a `TrainState`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._base.modes import is_transformed
from .._modules.mutable_value import Buffers
from .buffer_averages import BufferAverages
from .flat_buffer import FlatBuffer
from .flat_group import FlatGroup
from .layout import Layout, LossKey
from .loss_scale import ScaleState
from .narrow import DecodedLeaves, NarrowBuffer, Stored, as_seen, decoded
from .slots import HALF, WEIGHTS, Key


@dataclass(frozen=True)
class PackedState:
    """The values of a state, as the step works on them.

    Only flat buffers are ever overwritten. The other tensors pass from state to state, and the user gets copies.
    """

    layout: Layout
    devices: tuple[torch.device, ...]
    """The device of each leaf."""
    flat_buffers: dict[FlatGroup, dict[Key, FlatBuffer]]
    scalars: dict[FlatGroup, dict[Key, Tensor]]
    """Vectors with a number for each leaf of the group, such as its count of applied updates."""
    unpacked_slots: dict[str, dict[str, Any]]
    """For each partition whose rules need whole leaves, its optimizer state by slot and path."""
    counts: dict[str, Tensor]
    frozen: dict[int, Tensor]
    buffers: Buffers
    scales: dict[LossKey, ScaleState]
    calls: int | Tensor
    """`state.step`. Like `seed`, it is a Python integer unless a transform wraps it."""
    seed: int | Tensor
    buffer_averages: BufferAverages = field(default_factory=dict)
    rounding_seeds: dict[LossKey, Tensor] = field(default_factory=dict)
    """For a narrow state, each loss's seed for the present call. They are tensors so that a trace can take them."""

    @property
    def scalar_device(self) -> torch.device:
        """The device of the counts, the loss scales and the other scalars."""
        return next(iter(self.flat_buffers)).device

    def replace(self, **fields: Any) -> "PackedState":
        """`dataclasses.replace` without its checks, which a small step would feel."""
        new = object.__new__(PackedState)
        vars(new).update(vars(self), **fields)
        return new

    def weights(self) -> Sequence[Tensor]:
        """Every master weight, by leaf id. These are the state's own tensors: don't write to them, or hand them out."""
        stored: list[Any] = self.stored_weights()
        return DecodedLeaves(stored) if self.layout.is_narrow else stored

    def stored_weights(self) -> list[Stored]:
        found: dict[int, Stored] = dict(self.frozen)
        for group, flat_buffers in self.flat_buffers.items():
            found.update(zip(group.leaf_ids, flat_buffers[WEIGHTS].stored_leaves))
        return list(map(found.__getitem__, range(len(self.devices))))

    def weights_to_select(self, originals: Mapping[int, Tensor]) -> DecodedLeaves:
        """The weights for a selector's predicate: the tensor in `originals` if that has the leaf's shape."""
        weights = [
            given if (given := originals.get(i)) is not None and given.shape == leaf.full_shape else as_seen(own, leaf)
            for i, (own, leaf) in enumerate(zip(self.stored_weights(), self.layout.leaves))
        ]
        return DecodedLeaves(weights, decoded)

    def forward_weights(self) -> list[Tensor]:
        """Every leaf as a forward pass gets it: its half copy, if it has one."""
        found = self.frozen | self.forward_weights_of(self.flat_buffers)
        return list(map(found.__getitem__, range(len(self.devices))))

    def forward_weights_of(self, groups: Iterable[FlatGroup]) -> dict[int, Tensor]:
        """The same for the leaves of some groups, by id."""
        found: dict[int, Tensor] = {}
        for group in groups:
            flat_buffer = self.flat_buffers[group][WEIGHTS]
            if group.half:
                flat_buffer = self.flat_buffers[group].get(HALF) or half_copy(flat_buffer)
            found.update(zip(group.leaf_ids, flat_buffer.leaves))
        return found

    def with_masters(self, moved: Mapping[int, Tensor]) -> "PackedState":
        """For a forward pass at other weights, which `moved` gives. Its half copies are stale."""
        flat_buffers = dict(self.flat_buffers)
        for group in (group for group in self.flat_buffers if not moved.keys().isdisjoint(group.leaf_ids)):
            leaves = map(moved.get, group.leaf_ids, flat_buffers[group][WEIGHTS].leaves)
            flat_buffers[group] = flat_buffers[group] | {WEIGHTS: FlatBuffer(group, list(leaves))}
        return self.replace(flat_buffers=flat_buffers)

    def with_leaves_as_buffers(self) -> "PackedState":
        """List the mutable leaves among the buffers too, so that one loss moves them and rolls them back alike."""
        paths = self.layout.paths
        return self.replace(buffers=self.buffers | {paths[i]: self.frozen[i] for i in self.layout.mutable})

    def with_leaves_from_buffers(self) -> "PackedState":
        """The inverse of `with_leaves_as_buffers`."""
        buffers, paths = dict(self.buffers), self.layout.paths
        frozen = self.frozen | {i: buffers.pop(paths[i]) for i in self.layout.mutable}
        return self.replace(frozen=frozen, buffers=buffers)

    def safe_to_return(self, source: "PackedState", *, spent: bool = False) -> "PackedState":
        """Make this state safe to give to the user, though it was computed from `source`.

        Buffers that the user holds views of are copied. Those shared with `source` are marked copy-on-write, unless
        `source` is `spent` by donation.
        """
        copies: dict[FlatGroup, dict[Key, FlatBuffer]] = {}
        for group, flat_buffers in self.flat_buffers.items():
            copies[group] = new = {key: each.copy() if each.exposed else each for key, each in flat_buffers.items()}
            for key, flat_buffer in () if spent else source.flat_buffers.get(group, {}).items():
                if new.get(key) is flat_buffer:
                    flat_buffer.shared = True
        return self.replace(flat_buffers=copies)


def half_copy(weights: FlatBuffer) -> FlatBuffer:
    """Compute the `HALF` buffer of a group from its master weights."""
    if isinstance(weights, NarrowBuffer):
        return weights.half
    dtype = weights.group.slot_spec(HALF).dtype
    if weights.flat is None or is_transformed():
        return FlatBuffer(weights.group, [leaf.to(dtype) for leaf in weights.leaves])
    return FlatBuffer(weights.group, weights.flat.to(dtype))


Commit: TypeAlias = Callable[[Callable[[], PackedState]], PackedState]
"""Calls a function that writes the next state, and returns that state. `Donation.commit` is one."""
