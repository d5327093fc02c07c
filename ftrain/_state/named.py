"""Between a state's contents and the named tensors that the user sees, edits and maps over."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import _torch, tree
from .._loss_scale import ScaleState
from .._messages import describe
from .._paths import by_path, mismatch
from .._tensors import CPU, HALF_DTYPES, alias, send, widest
from ..optim._maths import COUNT, STEP
from .column import Column
from .contents import HALF, WEIGHTS, Contents, Key
from .group import Group
from .layout import Layout
from .place import whole

FIELDS = ("params", "buffers", "opt_state", "loss_scale", "scale_counters", "step", "seed")
"""Here `params` and `buffers` are flat dicts by path."""

_COUNTERS = ScaleState._fields[1:]


def export(contents: Contents, field: str) -> Any:
    """A field's named tensors. Editing them changes this state alone, and `absorb` finds the edits."""
    layout = contents.layout
    match field:
        case "params":
            found = {i: alias(tensor) for i, tensor in contents.frozen.items()} | _lend(contents, WEIGHTS)
            return {path: layout.shown(i, found[i]) for i, path in enumerate(layout.paths)}
        case "buffers":
            return {path: buffer.clone() for path, buffer in contents.buffers.items()}
        case "opt_state":
            return {name: _export_partition(contents, name) for name in layout.members}
        case "loss_scale":
            return _by_loss({key: state.scale.clone() for key, state in contents.scales.items()})
        case "scale_counters":
            scales = contents.scales.items()
            return _by_loss({key: {name: getattr(state, name).clone() for name in _COUNTERS} for key, state in scales})
    value = contents.calls if field == "step" else contents.seed
    return value.clone() if isinstance(value, Tensor) else torch.tensor(value, device=CPU)


def absorb(layout: Layout, base: Contents | None, fields: Mapping[str, Any]) -> Contents:
    """`base`, with whatever the named tensors in `fields` hold now. Without a base, every field must be there."""
    contents = _absorb_params(layout, base, fields["params"]) if "params" in fields else base
    assert contents is not None
    if "opt_state" in fields:
        contents = _absorb_opt_state(contents, fields["opt_state"])
    changes: dict[str, Any] = {}
    if "buffers" in fields:
        changes["buffers"] = _read_buffers(base, fields["buffers"])
    if "loss_scale" in fields or "scale_counters" in fields:
        changes["scales"] = _read_scales(contents, fields)
    for field, name in (("step", "calls"), ("seed", "seed")):
        if field in fields:
            value = _scalar(fields[field], f"state.{field}", torch.int64, CPU)
            changes[name] = value if _torch.transform_level() else int(value)
    return replace(contents, **changes)


def _lend(contents: Contents, key: Key) -> dict[int, Tensor]:
    found: dict[int, Tensor] = {}
    for group, columns in contents.columns.items():
        if key in columns:
            if columns[key].shared:
                columns[key] = columns[key].copy()
            found.update(zip(group.numbers, columns[key].lend()))
            if key == WEIGHTS:
                columns.pop(HALF, None)
    return found


def _export_partition(contents: Contents, name: str) -> dict[str, Any]:
    layout, storage = contents.layout, contents.layout.storage[name]
    if storage.loose:
        return {COUNT: contents.counts[name].clone(), **tree.map(torch.clone, contents.loose[name])}
    slots: dict[str, dict[int, Tensor]] = {slot: {} for slot in storage.scalars}
    for group, own in contents.scalars.items():
        for slot in storage.scalars if name in group.parts else ():
            slots[slot].update(zip(group.numbers, map(torch.clone, own[name, slot].unbind())))
    for slot in storage.slots:
        slots[slot] = {i: layout.shown(i, tensor) for i, tensor in _lend(contents, (name, slot)).items()}
    named = {slot: {layout.paths[i]: found[i] for i in layout.members[name]} for slot, found in slots.items()}
    return {COUNT: contents.counts[name].clone(), **named}


def _by_loss(values: dict[Any, Any]) -> Any:
    return values.get(None, values)


def _absorb_params(layout: Layout, base: Contents | None, params: Mapping[str, Any]) -> Contents:
    tensors = [params[path] for path in layout.paths]
    if base is None:
        devices = tuple(getattr(tensor, "device", CPU) for tensor in tensors)
        groups = layout.groups(devices)
        base = Contents(layout, devices, {group: {} for group in groups}, {}, {}, {}, {}, {}, {}, 0, 0)
    frozen = {i: _checked(base, i, tensors[i], "state.params") for i in layout.frozen}
    columns = {
        group: own | {WEIGHTS: _column(base, group, WEIGHTS, [tensors[i] for i in group.numbers], "state.params")}
        for group, own in base.columns.items()
    }
    for own in columns.values():
        own.pop(HALF, None)
    return replace(base, frozen=frozen, columns=columns)


def _absorb_opt_state(contents: Contents, opt_state: Any) -> Contents:
    layout, home = contents.layout, contents.home
    _check_keys(opt_state, list(layout.members), "state.opt_state")
    columns = {group: dict(own) for group, own in contents.columns.items()}
    scalars: dict[Group, dict[Key, Tensor]] = {group: {} for group in columns}
    counts, loose = {}, {}
    for name, members in layout.members.items():
        where, slots, storage = f"state.opt_state[{name!r}]", opt_state[name], layout.storage[name]
        kept = contents.loose.get(name, slots) if storage.loose else [*storage.scalars, *storage.slots]
        _check_keys(slots, [COUNT, *kept], where)
        counts[name] = _scalar(slots[COUNT], f"{where}[{COUNT!r}]", torch.int64, home)
        if storage.loose:
            loose[name] = _read_loose(
                {slot: slots[slot] for slot in slots if slot != COUNT}, contents.loose.get(name), where
            )
        for slot in (*storage.scalars, *storage.slots):
            what = f"{where}[{slot!r}]"
            _check_keys(slots[slot], [layout.paths[i] for i in members], what)
            for group in (group for group in columns if name in group.parts):
                tensors = [slots[slot][layout.paths[i]] for i in group.numbers]
                if slot in storage.scalars:
                    dtype = torch.int64 if slot == STEP else widest(home)
                    scalars[group][name, slot] = torch.stack([_scalar(t, what, dtype, home) for t in tensors])
                else:
                    columns[group][name, slot] = _column(contents, group, (name, slot), tensors, what)
    return replace(contents, columns=columns, scalars=scalars, loose=loose, counts=counts)


def _read_loose(slots: dict[str, Any], old: dict[str, Any] | None, where: str) -> dict[str, Any]:
    new = by_path(slots)
    before = new if old is None else by_path(old)
    _check_keys(new, list(before), where)
    return tree.unflatten(
        tree.structure(slots), [_copy_like(before[p], t, f"{p!r} in {where}") for p, t in new.items()]
    )


def _copy_like(like: Any, tensor: Any, what: str) -> Tensor:
    if not isinstance(like, Tensor):
        raise ValueError(f"{what} is {describe(tensor)}, but must be a tensor.")
    return _fitting(tensor, like.shape, like.dtype, like.device, what).clone()


def _column(base: Contents, group: Group, key: Key, tensors: Sequence[Any], where: str) -> Column:
    old = base.columns[group].get(key)
    if old is not None and old.is_loan(tensors):
        return old
    return Column(group, [_checked(base, i, tensor, where) for i, tensor in zip(group.numbers, tensors)], lent=True)


def _checked(contents: Contents, i: int, tensor: Any, where: str) -> Tensor:
    leaf, what = contents.layout.leaves[i], f"{contents.layout.paths[i]!r} in {where}"
    tensor = _fitting(tensor, leaf.whole_shape, leaf.dtype, contents.devices[i], what)
    return leaf.place.piece(tensor) if leaf.place else whole(tensor)


def _fitting(tensor: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device, what: str) -> Tensor:
    is_tensor = isinstance(tensor, Tensor)
    if is_tensor and tensor.dtype in HALF_DTYPES and dtype == torch.float32:
        tensor = tensor.float()
    if not is_tensor or tensor.shape != tuple(shape) or tensor.dtype != dtype:
        raise ValueError(
            f"{what} is {describe(tensor)}, but must be a {dtype} tensor of shape {tuple(shape)}. Convert it, or "
            "call init again for another shape or dtype. A stack of states is for torch.func.vmap."
        )
    if tensor.device != device:
        raise ValueError(f"{what} is on {tensor.device}, but must be on {device}. state.to moves a whole state.")
    return alias(tensor)


def _read_buffers(base: Contents | None, buffers: Mapping[str, Any]) -> dict[str, Tensor]:
    if base is not None:
        _check_keys(buffers, list(base.buffers), "state.buffers")
    before = buffers if base is None else base.buffers
    return {path: _copy_like(before[path], buffer, f"{path!r} in state.buffers") for path, buffer in buffers.items()}


def _read_scales(contents: Contents, fields: Mapping[str, Any]) -> dict[Any, ScaleState]:
    losses, home = contents.layout.losses, contents.home
    values = {key: contents.scales[key]._asdict() if contents.scales else {} for key in losses}
    for field in fields.keys() & {"loss_scale", "scale_counters"}:
        by_loss = {None: fields[field]} if losses == (None,) else fields[field]
        _check_keys(by_loss, losses, f"state.{field}")
        for key, given in by_loss.items():
            if field == "loss_scale":
                values[key]["scale"] = _scalar(given, "state.loss_scale", torch.float32, home)
            else:
                values[key] |= {name: _scalar(given[name], name, torch.int64, home) for name in _COUNTERS}
    return {key: ScaleState(**own) for key, own in values.items()}


def _scalar(value: Any, what: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(value, int | float):
        return torch.full((), value, dtype=dtype, device=device)
    if not isinstance(value, Tensor) or value.ndim:
        raise ValueError(f"{what} holds {describe(value)} for a scalar. A stack of states is for torch.func.vmap.")
    return send(alias(value).to(dtype, copy=True), device)


def _check_keys(given: Any, expected: Sequence[Any], what: str) -> None:
    got = list(given) if isinstance(given, Mapping) else []
    if set(got) != set(expected):
        raise mismatch(what, expected, got)
