"""`step.init`: the first state, from parameters or from a state that another step made."""

from dataclasses import replace
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from .._loss_scale import first_scale
from .._messages import warn
from .._precision import check_weight
from .._state.column import Column
from .._state.contents import WEIGHTS, Contents, Key
from .._state.group import Group
from .._state.layout import Layout
from .._state.model import RELEASED, Model, read_model
from .._state.named import absorb, export
from .._state.train_state import TrainState
from .._tensors import alias, constant, real
from ..optim._program import COUNT, STEP
from .fit import lay_out
from .options import Options


def first_state(options: Options, params: Any, seed: int | None) -> TrainState:
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, Integral)):
        raise TypeError(f"seed must be an integer or None, not {seed!r}.")
    if isinstance(params, TrainState):
        contents = _carried_over(options, params)
    else:
        model, tensors, buffers = read_model(params)
        layout = lay_out(options, model, tensors, [tensor.dtype for tensor in tensors], _fixed(tensors))
        contents = _fresh(options, layout, tensors, buffers)
    _warn_of_eval_mode(contents.layout)
    return TrainState._of(contents if seed is None else replace(contents, seed=int(seed) % 2**63))


def _fixed(tensors: list[Tensor]) -> set[int]:
    return {
        i
        for i, tensor in enumerate(tensors)
        if not (tensor.is_floating_point() or tensor.is_complex())
        or (isinstance(tensor, nn.Parameter) and not tensor.requires_grad)
    }


def _fresh(options: Options, layout: Layout, tensors: list[Tensor], buffers: dict[str, Tensor]) -> Contents:
    for path, tensor in zip(layout.paths, tensors):
        if getattr(tensor, RELEASED, False):
            raise ValueError(
                f"The module's {path!r} is empty: its values are in a state. Give init that state, or call "
                "ftrain.write_back(state) first."
            )
    devices = tuple(tensor.device for tensor in tensors)
    groups = layout.groups(devices)
    home = groups[0].device
    columns = {group: _first_columns(options, group, [alias(tensors[i]) for i in group.numbers]) for group in groups}
    if not _torch.transform_level():
        for group in groups:
            for i, weight in zip(group.numbers, columns[group][WEIGHTS].leaves):
                check_weight(layout.paths[i], weight, group.half)
    zero = constant(0, torch.int64, home)
    return Contents(
        layout,
        devices,
        columns,
        steps={group: dict.fromkeys(group.parts, zero.expand(len(group.numbers))) for group in groups},
        counts=dict.fromkeys(layout.members, zero),
        frozen={i: alias(tensors[i]).to(layout.leaves[i].dtype) for i in layout.frozen},
        buffers={path: alias(buffer).clone() for path, buffer in buffers.items()},
        scales=dict.fromkeys(layout.losses, first_scale(options.loss_scale, home)),
        calls=0,
        seed=torch.initial_seed() % 2**63,
    )


def _first_columns(options: Options, group: Group, tensors: list[Tensor]) -> dict[Key, Column]:
    weights = Column(
        group, [t.to(leaf.dtype) for t, leaf in zip(tensors, group.leaves)] if _torch.transform_level() else tensors
    ).copy()
    columns = {WEIGHTS: weights}
    for name in group.parts:
        part = options.program.trained[name]
        if weights.flat is not None:
            columns |= {
                (name, slot): Column(group, flat.clone() if flat is weights.flat else flat)
                for slot, flat in part.first_slots(weights.flat).items()
            }
            continue
        made = [part.first_slots(real(leaf)) for leaf in weights.leaves]
        for slot in part.maths.slot_names:
            leaves = [torch.view_as_complex(own[slot]) if group.is_complex else own[slot] for own in made]
            columns[name, slot] = Column(group, leaves)
    return columns


def _carried_over(options: Options, state: TrainState) -> Contents:
    """The modules are read again, for their structure, flags and modes. The values are the state's."""
    old = state._current()
    before, weights = old.layout.model, old.weights()
    plain = {entry: _still_own(before, entry, weights[entry]) for entry in before.entries if isinstance(entry, int)}
    model, tensors, buffers = read_model(before.given(plain))
    fixed, dtypes = _fixed(tensors), [tensor.dtype for tensor in tensors]
    kept: dict[str, str] = {}
    for i, j in _same_leaves(model, before, tensors, weights).items():
        kept[model.index.paths[i]], tensors[i] = before.index.paths[j], weights[j]
        if i not in model.owners:
            dtypes[i] = old.layout.leaves[j].given
            fixed |= {i} if old.layout.leaves[j].fixed else set()
    old_paths = {id(site.module): site.path for site in before.sites}
    moved = {old_paths[id(site.module)]: site.path for site in model.sites if id(site.module) in old_paths}
    for path, buffer in old.buffers.items():
        owner, _, name = path.rpartition(".")
        if owner in moved:
            buffers[f"{moved[owner]}.{name}".lstrip(".")] = buffer

    layout = lay_out(options, model, tensors, dtypes, fixed)
    new = _fresh(options, layout, tensors, buffers)
    opt_state = export(new, "opt_state")
    _carry_slots(opt_state, state.opt_state, kept)
    new = absorb(layout, new, {"opt_state": opt_state}).separated(new, spent=True)
    if layout.dynamic and old.layout.dynamic:
        same = {key: old.scales[key] for key in layout.losses if key in old.scales and old.home == new.home}
        new = replace(new, scales=new.scales | same)
    return replace(new, calls=old.calls, seed=old.seed)


def _still_own(model: Model, i: int, value: Tensor) -> Tensor:
    """A plain leaf that is also a module's parameter stays tied to it."""
    if i not in model.owners:
        return value
    site, name = model.owners[i]
    own = _torch.own_parameters(site.module).get(name)
    return value if own is None else own


def _same_leaves(model: Model, before: Model, tensors: list[Tensor], weights: list[Tensor]) -> dict[int, int]:
    """The old number of each leaf that is still there: a parameter is known by its module and name, not its path."""
    by_owner = {(id(site.module), name): i for site in before.sites for name, i in site.params.items()}
    by_path = {path: i for i, path in enumerate(before.index.paths)}
    same = {}
    for i, tensor in enumerate(tensors):
        site, name = model.owners.get(i, (None, ""))
        j = by_owner.get((id(site.module), name)) if site else by_path.get(model.index.paths[i])
        if j is not None and (tensor.shape == weights[j].shape or getattr(tensor, RELEASED, False)):
            same[i] = j
    return same


def _carry_slots(new: dict[str, dict[str, Any]], old: dict[str, dict[str, Any]], kept: dict[str, str]) -> None:
    """A leaf keeps its slots if one old partition has every one that it needs now: its namesake, for choice."""
    for name, slots in new.items():
        if name in old:
            slots[COUNT].copy_(old[name][COUNT])
        needed = slots.keys() - {COUNT}
        sources = [old[other] for other in sorted(old, key=lambda other: other != name) if needed <= old[other].keys()]
        for path in slots[STEP].keys() & kept.keys():
            source = next((source for source in sources if kept[path] in source[STEP]), None)
            for slot in needed if source else ():
                slots[slot][path].copy_((source or {})[slot][kept[path]])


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
