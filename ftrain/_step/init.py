"""`step.init`: the first state, from parameters or from a state that another step made."""

from contextlib import nullcontext
from dataclasses import replace
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from .._distributed.placing import as_on_first, first_pieces, placed
from .._distributed.team import Team
from .._loss_scale import first_scale
from .._messages import warn
from .._nesting import check_not_nested
from .._precision import check_weight
from .._state.column import Column
from .._state.contents import WEIGHTS, Contents, Key
from .._state.group import Group
from .._state.layout import Layout
from .._state.model import RELEASED, read_model
from .._state.place import Place, is_dtensor
from .._state.train_state import TrainState
from .._tensors import address, alias, constant, real, widest
from ..optim._leafwise import first_state as first_slots
from ..optim._leafwise import like
from ..optim._maths import STEP
from .carry import Carried
from .company import structure
from .fit import lay_out
from .options import Options


def first_state(options: Options, params: Any, seed: int | None) -> TrainState:
    check_not_nested("step.init")
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, Integral)):
        raise TypeError(f"seed must be an integer or None, not {seed!r}.")
    old = Carried(_latest(params)) if isinstance(params, TrainState) else None
    model, given, buffers = (old.model, old.given, old.buffers) if old else read_model(params)
    places = [Place.of(tensor) for tensor in given if is_dtensor(tensor)]
    team = Team(options.mesh, places) if options.mesh is not None or places else None
    with team.together() if team else nullcontext():
        dtypes = old.dtypes if old else [tensor.dtype for tensor in given]
        layout = lay_out(options, model, given, dtypes, _fixed(given) | (old.fixed if old else set()))
        tensors = old.values(layout) if old else given
        _check_not_released(layout, tensors)
        layout = placed(layout, options.program, tensors, options.mesh, options.shard) if team else layout
    if team:
        shapes = {f"the buffer {path!r}": (tuple(buffer.shape), buffer.dtype) for path, buffer in buffers.items()}
        team.agree({"the call": "step.init"} | structure(options, layout) | shapes)
        tensors = first_pieces(team, layout, tensors, layout.frozen)
    with team.together() if team else nullcontext():
        contents = _fresh(options, layout, tensors, buffers)
    if team:
        team.agree({"the call": "step.init"})
    contents = old.into(contents) if old else contents
    contents = contents if seed is None else replace(contents, seed=int(seed) % 2**63)
    _warn_of_eval_mode(layout)
    return TrainState._of(as_on_first(team, contents, slots=bool(old)) if team else contents)


def _latest(state: TrainState) -> TrainState:
    return TrainState._of(lost) if (lost := state._lost_heir()) else state


def _fixed(tensors: list[Tensor]) -> set[int]:
    return {
        i
        for i, tensor in enumerate(tensors)
        if not (tensor.is_floating_point() or tensor.is_complex())
        or (isinstance(tensor, nn.Parameter) and not tensor.requires_grad)
    }


def _check_not_released(layout: Layout, tensors: list[Tensor]) -> None:
    for path, tensor in zip(layout.paths, tensors):
        if getattr(tensor, RELEASED, False):
            raise ValueError(
                f"The module's {path!r} is empty: its values are in a state. Give init that state, or call "
                "ftrain.write_back(state) first."
            )


def _fresh(options: Options, layout: Layout, tensors: list[Tensor], buffers: dict[str, Tensor]) -> Contents:
    devices = tuple(tensor.device for tensor in tensors)
    groups = layout.groups(devices)
    home = groups[0].device
    columns = {group: _first_columns(options, group, [alias(tensors[i]) for i in group.numbers]) for group in groups}
    masters = {i: leaf for group in groups for i, leaf in zip(group.numbers, columns[group][WEIGHTS].leaves)}
    for i, weight in () if _torch.transform_level() else masters.items():
        check_weight(layout.paths[i], weight, layout.leaves[i].half)
    zero = constant(0, torch.int64, home)
    return Contents(
        layout,
        devices,
        columns,
        scalars={group: _first_scalars(options, group, home) for group in groups},
        loose={
            name: first_slots(part, layout.paths, {i: masters[i] for i in layout.members[name]}, home)
            for name, part in options.program.kept.items()
            if part.storage.loose
        },
        counts=dict.fromkeys(layout.members, zero),
        frozen={i: alias(tensors[i]).to(layout.leaves[i].dtype) for i in layout.frozen},
        buffers={path: alias(buffer).clone() for path, buffer in buffers.items()},
        scales=dict.fromkeys(layout.losses, first_scale(options.loss_scale, home)),
        calls=0,
        seed=torch.initial_seed() % 2**63,
    )


def _first_columns(options: Options, group: Group, tensors: list[Tensor]) -> dict[Key, Column]:
    if _torch.transform_level():  # where a copy keeps its dtype, as nothing is packed
        tensors = [tensor.to(leaf.dtype) for tensor, leaf in zip(tensors, group.leaves)]
    weights = Column(group, tensors).copy()
    columns = {WEIGHTS: weights}
    for name in group.parts:
        part = options.program.kept[name]
        if part.storage.loose:
            continue
        if weights.flat is None:
            made = [dict(part.first_slots(real(leaf))) for leaf in weights.leaves]
            for slot in part.storage.slots:
                columns[name, slot] = Column(group, [like(own[slot], t) for own, t in zip(made, tensors)]).copy()
            continue
        for slot, flat in part.first_slots(weights.flat):
            is_taken = any(
                column.flat is not None and address(column.flat) == address(flat) for column in columns.values()
            )
            columns[name, slot] = Column(group, flat.clone() if is_taken else flat.contiguous())
    return columns


def _first_scalars(options: Options, group: Group, home: torch.device) -> dict[Key, Tensor]:
    scalars = {}
    for name in group.parts:
        if not (part := options.program.kept[name]).storage.loose:
            scalars[name, STEP] = constant(0, torch.int64, home)
            scalars |= {(name, slot): constant(value, widest(home), home) for slot, value in part.first_scalars.items()}
    return {key: value.expand(len(group.numbers)) for key, value in scalars.items()}


def _warn_of_eval_mode(layout: Layout) -> None:
    model = layout.model
    for path, entry in zip(model.entry_paths, model.entries):
        if isinstance(entry, int) or any(module.training for module in entry.modules()):
            continue
        inside = {id(module) for module in entry.modules()}
        if any(
            id(site.module) in inside and i in layout.parts_of for site in model.sites for i in site.params.values()
        ):
            warn(
                f"The module{f' {path!r}' if path else ''} is in eval mode, and every step will run it so: no dropout, "
                "and fixed BatchNorm statistics. Call .train() before init, unless you mean that."
            )
