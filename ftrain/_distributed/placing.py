"""Decides which rank holds which piece of each leaf, and gives every rank its pieces of the first rank's weights."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from .. import tree
from .._base.errors import listing, warn
from .._base.tensors import CPU, alias, as_bytes
from .._optim_core.resolved import ResolvedSpec
from .._state.layout import Layout
from .._state.packed import PackedState
from .._state.sharding import ShardSpec, is_dtensor, to_local
from .._update.polyak import polyak_sources
from .process_groups import ProcessGroups

Shard: TypeAlias = Literal["optimizer", "params"] | None


def placed(layout: Layout, resolved: ResolvedSpec, tensors: Sequence[Any], mesh: Any, shard: Shard) -> Layout:
    """A layout of whole leaves, with the shapes of this rank's pieces instead."""
    modules = layout.model.owners
    given = {i: ShardSpec.of(t) for i, t in enumerate(tensors) if is_dtensor(t)}
    needs_whole = _whole_partitions(resolved)
    for i, shard_spec in given.items():
        if any(how.is_partial() for how in shard_spec.placements):
            raise ValueError(f"{layout.paths[i]!r} is a DTensor with a partial sum. Redistribute it before init.")
        if names := needs_whole.keys() & layout.partitions_of.get(i, ()):
            raise ValueError(
                f"{layout.paths[i]!r} is a DTensor, but {needs_whole[names.pop()]} needs whole leaves. Give it an "
                "elementwise optimizer such as optim.adamw, in a partition of its own."
            )
    if mesh is not None and (strays := [i for i in layout.partitions_of if tensors[i].device.type != mesh.device_type]):
        raise ValueError(
            f"{listing(layout.paths[i] for i in strays)}: on {tensors[strays[0]].device}, but the mesh is of "
            f"{mesh.device_type} devices. Move the model to this rank's device before init."
        )
    shard_specs, process_groups = dict(given), ProcessGroups(mesh, list(given.values()))
    if shard and process_groups.data:
        sources = polyak_sources(resolved, layout.model.index, tensors, layout.members)
        whole = {i for name in needs_whole for i in layout.members[name]} | given.keys()
        whole |= {i for pair in sources.items() if whole.intersection(pair) for i in pair}
        for name, rule in needs_whole.items():
            warn(
                f"{rule} needs whole leaves, so those of partition {name!r} are not sharded: every rank holds and "
                "updates them all. To shard them, use an elementwise optimizer such as optim.adamw."
            )
        for i, tensor in enumerate(tensors):
            is_matrix = i in modules and is_plain(tensor.detach()) and tensor.is_floating_point() and tensor.ndim > 1
            is_cut = i in layout.partitions_of or (
                shard == "params" and is_matrix and tensor.device.type == mesh.device_type
            )
            if is_cut and i not in whole and tensor.ndim and tensor.numel():
                shard_specs[i] = _cut(tensor.shape, mesh, process_groups)
    leaves = list(layout.leaves)
    for i, shard_spec in shard_specs.items():
        shape = tuple(to_local(tensors[i]).shape) if shard_spec.given else _piece_shape(shard_spec)
        leaves[i] = replace(
            leaves[i], shape=shape, strides=torch.empty(shape, device="meta").stride(), shard_spec=shard_spec
        )
    return replace(layout, leaves=tuple(leaves), sharded_over=mesh if shard else None)


def first_pieces(
    process_groups: ProcessGroups, layout: Layout, tensors: Sequence[Any], shared: Collection[int]
) -> list[Tensor]:
    """Where a leaf is `shared` with the user and is the same as the first rank's, it stays the very tensor."""
    pieces = []
    for i, (tensor, leaf) in enumerate(zip(tensors, layout.leaves)):
        if leaf.shard_spec and leaf.shard_spec.given:
            own = alias(leaf.shard_spec.to_local(tensor))
            piece = process_groups.broadcast(own, but=leaf.shard_spec.axes)
        elif is_dtensor(tensor) or is_plain(own := alias(tensor)):
            own = alias(tensor.full_tensor() if is_dtensor(tensor) else tensor)
            piece = process_groups.broadcast(own)
        else:
            piece = own  # a sparse or quantized weight, which is frozen
        if leaf.shard_spec and not leaf.shard_spec.given:
            piece = leaf.shard_spec.to_local(piece).clone()
        elif i in shared and piece is not own and torch.equal(as_bytes(piece), as_bytes(own)):
            piece = own
        pieces.append(piece)
    return pieces


def as_on_first(process_groups: ProcessGroups, packed: PackedState, slots: bool) -> PackedState:
    """New contents with the first rank's buffers and seed, and if `slots`, all else that was carried over."""

    def first(value: Any) -> Any:
        return process_groups.broadcast(value) if isinstance(value, Tensor) and value.layout == torch.strided else value

    calls, seed = next(iter(process_groups.all_gather_object((packed.calls, packed.seed)).values()))
    buffers = packed.buffers | {path: first(packed.buffers[path]) for path in sorted(packed.buffers)}
    new = replace(packed, buffers=buffers, calls=calls, seed=seed)
    if not slots:
        return new
    for group, flat_buffers in new.flat_buffers.items():
        shard_spec = group.leaves[0].shard_spec
        for flat_buffer in flat_buffers.values():
            assert flat_buffer.flat is not None
            flat_buffer.flat.copy_(
                process_groups.broadcast(flat_buffer.flat, but=shard_spec.axes if shard_spec else ())
            )
    scalars = {}
    for group, own in new.scalars.items():
        order = torch.tensor(group.leaf_ids).argsort()  # a group is packed by the shapes of this rank's pieces
        scalars[group] = {key: first(vector[order])[order.argsort()] for key, vector in own.items()}
    counts, scales = tree.map(first, (new.counts, new.scales))
    return replace(
        new, scalars=scalars, unpacked_slots=_unpacked_slots_on_first(process_groups, new), counts=counts, scales=scales
    )


def is_plain(value: Any) -> bool:
    """Whether it is a tensor whose bytes are its values."""
    return type(value) is Tensor and value.layout == torch.strided and not value.is_quantized


def _unpacked_slots_on_first(process_groups: ProcessGroups, packed: PackedState) -> dict[str, dict[str, Any]]:
    """The other ranks may lack some of these slots, since a torch optimizer makes them at its first step."""
    leaves, structure = tree.flatten(packed.unpacked_slots)
    outlines = [(leaf.shape, leaf.dtype, leaf.is_cpu) for leaf in leaves]
    structure, outlines = next(iter(process_groups.all_gather_object((structure, outlines)).values()))
    firsts = []
    for k, (shape, dtype, is_cpu) in enumerate(outlines):
        own = (
            leaves[k]
            if process_groups.is_first
            else torch.empty(shape, dtype=dtype, device=CPU if is_cpu else packed.scalar_device)
        )
        firsts.append(process_groups.broadcast(own))
    return tree.unflatten(structure, firsts)


def _whole_partitions(resolved: ResolvedSpec) -> dict[str, str]:
    """The partitions that can't be updated piece by piece, each with the name of the rule to blame."""
    found: dict[str, str] = {}
    for name, partition in resolved.kept.items():
        rules = ["sam"] * bool(partition.sam) + [
            rule._kind() for _, rule in partition.prefixed if rule.scope != "elementwise"
        ]
        found |= {name: rules[0]} if rules else {}
    return found


def _cut(shape: Sequence[int], mesh: Any, process_groups: ProcessGroups) -> ShardSpec:
    """Along the last data axis, and the first dimension that divides evenly, or else the longest."""
    from torch.distributed.tensor import Replicate, Shard

    ranks = process_groups.data[-1].size()
    dim = next((k for k, size in enumerate(shape) if size % ranks == 0), list(shape).index(max(shape)))
    placements = [Shard(dim) if axis is process_groups.data[-1] else Replicate() for axis in mesh.get_all_groups()]
    return ShardSpec(mesh, tuple(placements), tuple(shape), False)


def _piece_shape(shard_spec: ShardSpec) -> tuple[int, ...]:
    """As `torch.chunk` cuts, so the last pieces may be short or empty."""
    (axis,), shape = shard_spec.axes, list(shard_spec.shape)
    dim = shard_spec.cut_along
    chunk = -(-shape[dim] // axis.size())
    shape[dim] = max(0, min(chunk, shape[dim] - chunk * axis.rank()))
    return tuple(shape)
