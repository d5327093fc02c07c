"""Decides which rank holds which piece of each leaf, and gives every rank its pieces of the first rank's weights."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from .. import tree
from .._messages import listing, warn
from .._state.contents import Contents
from .._state.layout import Layout
from .._state.place import Place, is_dtensor, local
from .._tensors import CPU, alias, as_bytes
from ..optim._program import Program
from ..optim._traits import resolve_traits
from .team import Team

Shard: TypeAlias = Literal["optimizer", "params"] | None


def placed(layout: Layout, program: Program, tensors: Sequence[Any], mesh: Any, shard: Shard) -> Layout:
    """A layout of whole leaves, with the shapes of this rank's pieces instead."""
    modules = layout.model.owners
    given = {i: Place.of(t) for i, t in enumerate(tensors) if is_dtensor(t)}
    needs_whole = _whole_partitions(program)
    for i, place in given.items():
        if any(how.is_partial() for how in place.placements):
            raise ValueError(f"{layout.paths[i]!r} is a DTensor with a partial sum. Redistribute it before init.")
        if names := needs_whole.keys() & layout.parts_of.get(i, ()):
            raise ValueError(
                f"{layout.paths[i]!r} is a DTensor, but {needs_whole[names.pop()]} needs whole leaves. Give it an "
                "elementwise optimizer such as optim.adamw, in a partition of its own."
            )
    if mesh is not None and (strays := [i for i in layout.parts_of if tensors[i].device.type != mesh.device_type]):
        raise ValueError(
            f"{listing(layout.paths[i] for i in strays)}: on {tensors[strays[0]].device}, but the mesh is of "
            f"{mesh.device_type} devices. Move the model to this rank's device before init."
        )
    places, team = dict(given), Team(mesh, list(given.values()))
    if shard and team.data:
        sources = resolve_traits(program, layout.model.index, tensors, layout.members).sources
        whole = {i for name in needs_whole for i in layout.members[name]} | given.keys()
        whole |= {i for pair in sources.items() if whole.intersection(pair) for i in pair}
        for name, rule in needs_whole.items():
            warn(
                f"{rule} needs whole leaves, so those of partition {name!r} are not sharded: every rank holds and "
                "updates them all. To shard them, use an elementwise optimizer such as optim.adamw."
            )
        for i, tensor in enumerate(tensors):
            is_matrix = i in modules and is_plain(tensor.detach()) and tensor.is_floating_point() and tensor.ndim > 1
            is_cut = i in layout.parts_of or (
                shard == "params" and is_matrix and tensor.device.type == mesh.device_type
            )
            if is_cut and i not in whole and tensor.ndim and tensor.numel():
                places[i] = _cut(tensor.shape, mesh, team)
    leaves = list(layout.leaves)
    for i, place in places.items():
        shape = tuple(local(tensors[i]).shape) if place.given else _piece_shape(place)
        leaves[i] = replace(leaves[i], shape=shape, strides=torch.empty(shape, device="meta").stride(), place=place)
    return replace(layout, leaves=tuple(leaves), sharded_over=mesh if shard else None)


def first_pieces(team: Team, layout: Layout, tensors: Sequence[Any], shared: Collection[int]) -> list[Tensor]:
    """Where a leaf is `shared` with the user and is the same as the first rank's, it stays the very tensor."""
    pieces = []
    for i, (tensor, leaf) in enumerate(zip(tensors, layout.leaves)):
        if leaf.place and leaf.place.given:
            own = alias(leaf.place.piece(tensor))
            piece = team.from_first(own, but=leaf.place.axes)
        elif is_dtensor(tensor) or is_plain(own := alias(tensor)):
            own = alias(tensor.full_tensor() if is_dtensor(tensor) else tensor)
            piece = team.from_first(own)
        else:
            piece = own  # a sparse or quantized weight, which is frozen
        if leaf.place and not leaf.place.given:
            piece = leaf.place.piece(piece).clone()
        elif i in shared and piece is not own and torch.equal(as_bytes(piece), as_bytes(own)):
            piece = own
        pieces.append(piece)
    return pieces


def as_on_first(team: Team, contents: Contents, slots: bool) -> Contents:
    """New contents with the first rank's buffers and seed, and if `slots`, all else that was carried over."""

    def first(value: Any) -> Any:
        return team.from_first(value) if isinstance(value, Tensor) and value.layout == torch.strided else value

    calls, seed = next(iter(team.objects((contents.calls, contents.seed)).values()))
    buffers = contents.buffers | {path: first(contents.buffers[path]) for path in sorted(contents.buffers)}
    new = replace(contents, buffers=buffers, calls=calls, seed=seed)
    if not slots:
        return new
    for group, columns in new.columns.items():
        place = group.leaves[0].place
        for column in columns.values():
            assert column.flat is not None
            column.flat.copy_(team.from_first(column.flat, but=place.axes if place else ()))
    scalars = {}
    for group, own in new.scalars.items():
        order = torch.tensor(group.numbers).argsort()  # a group is packed by the shapes of this rank's pieces
        scalars[group] = {key: first(vector[order])[order.argsort()] for key, vector in own.items()}
    counts, scales = tree.map(first, (new.counts, new.scales))
    return replace(new, scalars=scalars, loose=_loose_on_first(team, new), counts=counts, scales=scales)


def is_plain(value: Any) -> bool:
    """Whether it is a tensor whose bytes are its values."""
    return type(value) is Tensor and value.layout == torch.strided and not value.is_quantized


def _loose_on_first(team: Team, contents: Contents) -> dict[str, dict[str, Any]]:
    """The other ranks may lack some of these slots, since a torch optimizer makes them at its first step."""
    leaves, structure = tree.flatten(contents.loose)
    outlines = [(leaf.shape, leaf.dtype, leaf.is_cpu) for leaf in leaves]
    structure, outlines = next(iter(team.objects((structure, outlines)).values()))
    firsts = []
    for k, (shape, dtype, is_cpu) in enumerate(outlines):
        own = leaves[k] if team.is_first else torch.empty(shape, dtype=dtype, device=CPU if is_cpu else contents.home)
        firsts.append(team.from_first(own))
    return tree.unflatten(structure, firsts)


def _whole_partitions(program: Program) -> dict[str, str]:
    """The partitions that can't be updated piece by piece, each with the name of the rule to blame."""
    found: dict[str, str] = {}
    for name, part in program.kept.items():
        rules = ["sam"] * bool(part.ascent) + [rule._kind() for _, rule in part.prefixed if rule.scope != "elementwise"]
        found |= {name: rules[0]} if rules else {}
    return found


def _cut(shape: Sequence[int], mesh: Any, team: Team) -> Place:
    """Along the last data axis, and the first dimension that divides evenly, or else the longest."""
    from torch.distributed.tensor import Replicate, Shard

    ranks = team.data[-1].size()
    dim = next((k for k, size in enumerate(shape) if size % ranks == 0), list(shape).index(max(shape)))
    placements = [Shard(dim) if axis is team.data[-1] else Replicate() for axis in mesh.get_all_groups()]
    return Place(mesh, tuple(placements), tuple(shape), False)


def _piece_shape(place: Place) -> tuple[int, ...]:
    """As `torch.chunk` cuts, so the last pieces may be short or empty."""
    (axis,), shape = place.axes, list(place.shape)
    dim = place.cut_along
    chunk = -(-shape[dim] // axis.size())
    shape[dim] = max(0, min(chunk, shape[dim] - chunk * axis.rank()))
    return tuple(shape)
