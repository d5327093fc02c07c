"""Builds a state's contents from a checkpoint, one tensor at a time, straight into new packed buffers."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._base.precision import check_weight
from .._state.flat_buffer import FlatBuffer
from .._state.flat_group import FlatGroup
from .._state.loss_scale import ScaleState
from .._state.packed import WEIGHTS, PackedState
from .container import Reader, dtype_name, named_dtype
from .match import Entry, Match, is_external, loss_key
from .pieces import chunks
from .values import Node, decode, outline, parts, read_tensor


def whole_state(reader: Reader, like: PackedState) -> PackedState:
    match, layout, description = Match(reader, like, None), like.layout, reader.description
    flat_buffers = {group: {WEIGHTS: read_weights(match, group)} for group in like.flat_buffers}
    scalars: dict[FlatGroup, dict[Any, Tensor]] = {group: {} for group in like.flat_buffers}
    counts, unpacked_slots = {}, {}
    for name, storage in layout.storage.items():
        saved = description["partitions"][name]
        counts[name] = read_tensor(reader, saved["count"], like.scalar_device)
        if storage.unfused_rules:
            unpacked_slots[name] = _unpacked_slots(match, name, saved)
        for slot in (*storage.scalars, *storage.slots):
            nodes = {match.numbers[path]: node for path, node in saved["slots"][slot]["leaves"].items()}
            for group in (group for group in like.flat_buffers if name in group.partitions):
                if slot in storage.slots:
                    flat_buffers[group][name, slot] = flat_buffer = _empty(group)
                    for i, target in zip(group.leaf_ids, flat_buffer.leaves):
                        _fill(match, i, nodes[i], target)
                else:
                    scalars[group][name, slot] = like.scalars[group][name, slot].new_empty(len(group.leaf_ids))
                    for i, target in zip(group.leaf_ids, scalars[group][name, slot].unbind()):
                        reader.read(nodes[i]["key"], target)
    new = replace(
        like,
        flat_buffers=flat_buffers,
        scalars=scalars,
        unpacked_slots=unpacked_slots,
        counts=counts,
        frozen=read_frozen(match),
        buffers=read_buffers(match),
        scales=_scales(reader, like),
        calls=int(read_tensor(reader, description["step"])),
        seed=int(read_tensor(reader, description["seed"])),
    )
    return checked(match, new)


def _empty(group: FlatGroup) -> FlatBuffer:
    """Only the padding is cleared, since the rest is about to be written."""
    flat = group.pool.empty(group.shape, group.dtype, group.device, keep=0)
    for leaf, start, end in zip(group.leaves, group.offsets, group.offsets[1:]):
        if start + leaf.size < end:
            flat.view(-1)[start + leaf.size : end].zero_()
    return FlatBuffer(group, flat)


def read_weights(match: Match, group: FlatGroup) -> FlatBuffer:
    flat_buffer = _empty(group)
    for i, target, old in zip(group.leaf_ids, flat_buffer.leaves, match.like.flat_buffers[group][WEIGHTS].leaves):
        if (node := match.weights.get(i, {}).get("value")) is None:
            target.copy_(old)
        else:
            _fill(match, i, node, target)
    return flat_buffer


def _fill(match: Match, i: int, node: Node, target: Tensor) -> Tensor:
    """With a leaf or a slot of one. A rank that keeps only a piece still reads it whole, for the checksum."""
    shard_spec = match.layout.shard_specs.get(i)
    if node["type"] == "tensor" and not shard_spec:
        match.reader.read_by_verify(node["key"], target)
        return target
    whole = read_tensor(match.reader, node).to_dense()
    return target.copy_(shard_spec.to_local(whole) if shard_spec else whole)


def read_frozen(match: Match) -> dict[int, Tensor]:
    found = dict(match.like.frozen)
    for i, old in found.items():
        if node := match.weights.get(i, {}).get("value"):
            is_piece = i in match.layout.shard_specs
            found[i] = _fill(match, i, node, torch.empty_like(old)) if is_piece else _in_place_of(match, node, old)
    return found


def read_buffers(match: Match) -> dict[str, Tensor]:
    like, found = match.like, dict(match.like.buffers)
    for path, entry in match.buffers.items():
        node, old = entry["value"], like.buffers.get(path)
        if node is None:
            found.pop(path, None)
        elif old is None:
            found[path] = read_tensor(match.reader, node, like.scalar_device)
        elif (new := outline(match.reader, node)).shape == old.shape and (
            new.dtype == old.dtype or not (match.is_whole or entry["changed"])
        ):
            found[path] = _in_place_of(match, node, old)
        else:
            found[path] = read_tensor(match.reader, node, old.device)
    return found


def _in_place_of(match: Match, node: Node, old: Tensor) -> Tensor:
    """The saved tensor, laid out as `old` is. If the two are the same it is `old`, so a base is in memory once."""
    if node["type"] == "tensor" and old.layout == torch.strided and parts(old):
        new = match.reader.read(node["key"], torch.empty_like(old))
    else:
        new = read_tensor(match.reader, node, old.device, old.dtype)
    before, after = parts(old) or {}, parts(new) or {}
    is_same = [part.shape for part in before.values()] == [part.shape for part in after.values()] and all(
        bytes(a) == bytes(b) for pair in zip(before.values(), after.values()) for a, b in zip(*map(chunks, pair))
    )
    return old if is_same and old.layout == new.layout else new


def _unpacked_slots(match: Match, name: str, saved: Entry) -> dict[str, Any]:
    """The slots of a partition that is not packed. `like` may lack some of them, if its optimizer is torch's."""
    like, layout, reader = match.like, match.layout, match.reader

    def value(node: Node, old: Any, i: int | None) -> Any:
        def tensor(own: Node) -> Tensor:
            shell = outline(reader, own)
            if own is node and isinstance(old, Tensor) and not is_external(layout, name):
                return read_tensor(reader, own | {"host": False}, old.device, old.dtype)
            if own is node and isinstance(old, Tensor) and (old.shape, old.dtype) == (shell.shape, shell.dtype):
                return read_tensor(reader, own | {"host": False}, old.device)
            if i is None:
                return read_tensor(reader, own, like.scalar_device)
            leaf, before = layout.leaves[i], named_dtype(match.weights[i]["dtype"])
            polyak_source = shell.dtype == before and bool(shell.ndim or not leaf.shape)
            return read_tensor(reader, own, like.devices[i], leaf.dtype if polyak_source else None)

        return decode(node, tensor)

    slots = {}
    is_in_order = [match.numbers[path] for path in saved["leaves"]] == list(layout.members[name])
    for slot, entry in saved["slots"].items():
        old = like.unpacked_slots[name].get(slot, {})
        if "value" in entry:
            slots[slot] = value(entry["value"], old, None)
            continue
        nodes = {match.numbers[path]: node for path, node in entry["leaves"].items()}
        numbers = nodes if is_in_order else sorted(nodes)
        slots[slot] = {layout.paths[i]: value(nodes[i], old.get(layout.paths[i]), i) for i in numbers}
    return slots


def _scales(reader: Reader, like: PackedState) -> dict[Any, ScaleState]:
    """A static scale belongs to the step. So it is never loaded, and a dynamic one doesn't start from it."""
    if like.layout.dynamic and not reader.description["dynamic"]:
        return like.scales
    saved = {loss_key(entry): entry for entry in reader.description["losses"]}
    scales = {
        key: ScaleState(*(read_tensor(reader, saved[key][name], like.scalar_device) for name in ScaleState._fields))
        for key in like.layout.losses
    }
    if like.layout.dynamic:
        return scales
    return {key: own._replace(scale=like.scales[key].scale) for key, own in scales.items()}


def checked(match: Match, packed: PackedState) -> PackedState:
    """A weight that was saved in another precision may be too large for this one."""
    match.reader.verify()
    layout, weights = packed.layout, packed.weights()
    for i, entry in match.weights.items():
        leaf = layout.leaves[i]
        precision = [dtype_name(leaf.dtype), leaf.half and dtype_name(leaf.half)]
        if i in layout.partitions_of and precision != [entry["dtype"], entry["half"]]:
            check_weight(layout.paths[i], weights[i], leaf.half)
    return packed
