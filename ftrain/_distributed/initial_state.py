"""Broadcasts the first rank's initial state to the other ranks."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import tree
from .._base.tensors import CPU, alias, as_bytes
from .._state.layout import Layout
from .._state.packed import PackedState
from .._state.sharding import ShardSpec, is_dtensor, to_local
from .process_groups import ProcessGroups
from .shard_specs import is_plain


def broadcast_weights(
    process_groups: ProcessGroups, layout: Layout, tensors: Sequence[Any], shared: Collection[int]
) -> list[Tensor]:
    """Broadcast the first rank's weights, and return this rank's local shard (or full copy) of each leaf.

    A leaf in `shared` keeps sharing memory with the user's tensor if it already equals the first rank's.
    """
    local_tensors = []
    for i, (tensor, leaf) in enumerate(zip(tensors, layout.leaves)):
        if leaf.shard_spec and leaf.shard_spec.given:
            local = alias(leaf.shard_spec.to_local(tensor))
            synced = process_groups.broadcast(local, but=leaf.shard_spec.axes)
        elif is_dtensor(tensor) or is_plain(local := alias(tensor)):
            local = alias(tensor.full_tensor() if is_dtensor(tensor) else tensor)
            synced = process_groups.broadcast(local)
        else:
            synced = local  # a sparse or quantized weight, which is frozen
        if leaf.shard_spec and not leaf.shard_spec.given:
            synced = leaf.shard_spec.to_local(synced).clone()
        elif (
            i in shared and synced is not local and not local.is_meta and torch.equal(as_bytes(synced), as_bytes(local))
        ):
            synced = local
        local_tensors.append(synced)
    return local_tensors


def broadcast_state(process_groups: ProcessGroups, packed: PackedState, slots: bool) -> PackedState:
    """Broadcast the first rank's buffers, step count and seed. With `slots`, its optimizer state and scales too."""

    def broadcast(value: Any) -> Any:
        return process_groups.broadcast(value) if isinstance(value, Tensor) and value.layout == torch.strided else value

    calls, seed = next(iter(process_groups.all_gather_object((packed.calls, packed.seed)).values()))
    buffers = packed.buffers | {path: broadcast(packed.buffers[path]) for path in sorted(packed.buffers)}
    averages = tree.map(broadcast, packed.buffer_averages)
    new = replace(packed, buffers=buffers, buffer_averages=averages, calls=calls, seed=seed)
    if not slots:
        return new
    for group, flat_buffers in new.flat_buffers.items():
        shard_spec = group.leaves[0].shard_spec
        for part in (part for flat_buffer in flat_buffers.values() for part in flat_buffer.parts):
            part.copy_(process_groups.broadcast(part, but=shard_spec.axes if shard_spec else ()))
    scalars = {}
    for group, vectors in new.scalars.items():
        order = torch.tensor(group.leaf_ids).argsort()  # the packing order depends on this rank's shard shapes
        scalars[group] = {key: broadcast(vector[order])[order.argsort()] for key, vector in vectors.items()}
    counts, scales = tree.map(broadcast, (new.counts, new.scales))
    return replace(
        new,
        scalars=scalars,
        unpacked_slots=_broadcast_unpacked_slots(process_groups, new),
        counts=counts,
        scales=scales,
    )


def _broadcast_unpacked_slots(process_groups: ProcessGroups, packed: PackedState) -> dict[str, dict[str, Any]]:
    """Broadcast the first rank's unpacked slots, and their tree structure.

    Other ranks may lack some of the slots, since a torch optimizer creates its state at its first step.
    """
    leaves, structure = tree.flatten(packed.unpacked_slots)
    shards = {path: leaf for path, leaf in zip(structure.paths(), leaves) if is_dtensor(leaf)}
    metadata = [(leaf.shape, leaf.dtype, leaf.is_cpu) for leaf in leaves]
    structure, metadata = next(iter(process_groups.all_gather_object((structure, metadata)).values()))
    received = []
    for k, (path, (shape, dtype, is_cpu)) in enumerate(zip(structure.paths(), metadata)):
        if path in shards:
            spec = ShardSpec.of(shards[path])
            received.append(spec.as_dtensor(process_groups.broadcast(to_local(shards[path]), but=spec.axes)))
            continue
        local = (
            leaves[k]
            if process_groups.is_first
            else torch.empty(shape, dtype=dtype, device=CPU if is_cpu else packed.scalar_device)
        )
        received.append(process_groups.broadcast(local))
    return tree.unflatten(structure, received)
