"""A group's flat buffers at `init`: a copy of its weights, and each slot's first value."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._base.modes import is_transformed
from .._base.tensors import address, real
from .._optim_core.leafwise import like
from .._optim_core.resolved import ResolvedSpec
from .._state.codecs import NEAREST
from .._state.flat_buffer import FlatBuffer
from .._state.flat_group import FlatGroup
from .._state.narrow import NarrowBuffer, encode_rows, row_spans
from .._state.slots import WEIGHTS, Key


def first_flat_buffers(resolved: ResolvedSpec, group: FlatGroup, tensors: Sequence[Tensor]) -> dict[Key, FlatBuffer]:
    if group.narrow:
        return _narrow(resolved, group, tensors)
    if is_transformed():  # nothing is packed under a transform, so the copy below wouldn't cast
        tensors = [tensor.to(leaf.dtype) for tensor, leaf in zip(tensors, group.leaves)]
    weights = FlatBuffer(group, tensors).copy()
    flat_buffers = {WEIGHTS: weights}
    for name in group.partitions:
        partition = resolved.kept[name]
        if partition.storage.unfused_rules:
            continue
        if weights.flat is None:
            slots_by_leaf = [dict(partition.first_slots(real(leaf))) for leaf in weights.leaves]
            for slot in partition.storage.slots:
                flat_buffers[name, slot] = FlatBuffer(
                    group, [like(slots[slot], t) for slots, t in zip(slots_by_leaf, tensors)]
                ).copy()
            continue
        for slot, flat in partition.first_slots(weights.flat):
            is_aliased = any(
                flat_buffer.flat is not None and address(flat_buffer.flat) == address(flat)
                for flat_buffer in flat_buffers.values()
            )
            flat_buffers[name, slot] = FlatBuffer(group, flat.clone() if is_aliased else flat.contiguous())
    return flat_buffers


def _narrow(resolved: ResolvedSpec, group: FlatGroup, tensors: Sequence[Tensor]) -> dict[Key, FlatBuffer]:
    """The slots start from the weights as they are stored, a few rows at a time."""
    spec = group.slot_spec(WEIGHTS)
    weights = NarrowBuffer.of(group, spec, tensors) if spec.codec else FlatBuffer(group, tensors).copy()
    flat_buffers = {WEIGHTS: weights}
    for key in ((name, slot) for name in group.partitions for slot in resolved.kept[name].storage.slots):
        if key in group.narrow:
            flat_buffers[key] = NarrowBuffer.zeros(group, group.narrow[key])
        else:
            flat_buffers[key] = FlatBuffer(group, torch.zeros(group.shape, dtype=group.dtype, device=group.device))
    for span in row_spans(weights.parts[0]) if group.device_type != "meta" else ():
        masters = spec.decode([part[span] for part in weights.parts])
        for name in group.partitions:
            for slot, rows in resolved.kept[name].first_slots(masters):
                if rows.any():
                    flat_buffers[name, slot] = target = flat_buffers[name, slot].packed()
                    encode_rows(group.slot_spec((name, slot)), rows, NEAREST, [part[span] for part in target.parts])
    return flat_buffers
