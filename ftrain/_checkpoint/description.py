"""A state as a checkpoint describes it: by name, partition, slot and path, with nothing of its packing."""

from typing import Any

import torch
from torch import Tensor

from .._state.contents import Contents
from .._state.model import all_buffers
from .._tensors import CPU
from ..optim._maths import COUNT
from .container import Source, dtype_name
from .pieces import checksum
from .values import Encoder, Node, parts

_PREFIX = "ftrain"


def describe_state(contents: Contents, extra: Any, frozen: bool) -> tuple[dict[str, Any], dict[str, Source]]:
    """The description, and the tensors that it refers to. The weights go first, to be sure of their plain names."""
    encoder, layout = Encoder(), contents.layout
    description = {
        "weights": [_weight(encoder, contents, i, weight, frozen) for i, weight in enumerate(contents.weights())],
        "buffers": _buffers(encoder, contents),
        "partitions": {name: _partition(encoder, contents, name) for name in layout.members},
        "losses": [_loss(encoder, contents, key) for key in layout.losses],
        "dynamic": layout.dynamic,
        "step": encoder.tensor(torch.tensor(int(contents.calls), device=CPU), f"{_PREFIX}/step"),
        "seed": encoder.tensor(torch.tensor(int(contents.seed), device=CPU), f"{_PREFIX}/seed"),
        "extra": encoder.value(extra, f"{_PREFIX}/extra"),
    }
    return description, encoder.sources


def slots_of(contents: Contents, name: str) -> dict[str, Any]:
    """`opt_state[name]` without its count, made of the state's own tensors: nothing is copied or lent."""
    layout, storage = contents.layout, contents.layout.storage[name]
    if storage.loose:
        return contents.loose[name]
    found: dict[str, dict[int, Tensor]] = {slot: {} for slot in (*storage.scalars, *storage.slots)}
    for group in (group for group in contents.columns if name in group.parts):
        for slot in storage.scalars:
            found[slot].update(zip(group.numbers, contents.scalars[group][name, slot].unbind()))
        for slot in storage.slots:
            found[slot].update(zip(group.numbers, contents.columns[group][name, slot].leaves))
    return {slot: {layout.paths[i]: own[i] for i in layout.members[name]} for slot, own in found.items()}


def buffer_names(contents: Contents) -> dict[str, list[str]]:
    """Every path of each of the state's buffers."""
    names = {path: [path] for path in contents.buffers}
    for other, first in contents.layout.model.buffer_ties.items():
        if first in names and other not in contents.buffers:
            names[first].append(other)
    return names


def fingerprint(tensor: Tensor) -> str | None:
    """None for a tensor whose bytes are out of reach."""
    dense = parts(tensor)
    return None if dense is None else checksum(dense.values())


def _weight(encoder: Encoder, contents: Contents, i: int, weight: Tensor, frozen: bool) -> dict[str, Any]:
    layout, leaf = contents.layout, contents.layout.leaves[i]
    entry = {
        "names": layout.model.index.names[i],
        "dtype": dtype_name(leaf.dtype),
        "shape": leaf.whole_shape,
        "given": dtype_name(leaf.given),
        "half": leaf.half and dtype_name(leaf.half),
    }
    if i not in contents.frozen or (frozen and leaf.place):
        return entry | {"value": _like_leaf(encoder, contents, i, weight, layout.paths[i])}
    if frozen:
        return entry | {"value": encoder.tensor(weight, layout.paths[i], "Leave frozen leaves out, with frozen=False.")}
    return entry | {"value": None, "crc32": fingerprint(layout.whole(i, weight))}


def _like_leaf(encoder: Encoder, contents: Contents, i: int, tensor: Tensor, key: str) -> Node:
    """A weight, or a packed slot of one. A sharded one is gathered when its turn to be written comes."""
    leaf = contents.layout.leaves[i]
    return encoder.add(Source(leaf.dtype, leaf.whole_shape, lambda: contents.layout.whole(i, tensor)), key)


def _buffers(encoder: Encoder, contents: Contents) -> list[dict[str, Any]]:
    """A buffer has `changed` if forward passes have made, dropped or reshaped it, so that a new module's differs."""
    model, names = contents.layout.model, buffer_names(contents)
    first = {path: (buffer.shape, buffer.dtype) for path, buffer in all_buffers(model.sites)}
    entries = [
        {
            "names": names[path],
            "value": encoder.tensor(buffer, path),
            "changed": first.get(path) != (buffer.shape, buffer.dtype),
        }
        for path, buffer in contents.buffers.items()
    ]
    held = {name for own in names.values() for name in own}
    return entries + [{"names": [path], "value": None, "changed": True} for path in first if path not in held]


def _partition(encoder: Encoder, contents: Contents, name: str) -> dict[str, Any]:
    layout, storage, where = contents.layout, contents.layout.storage[name], f"{_PREFIX}/opt_state/{name}"
    numbers = {layout.paths[i]: i for i in layout.members[name]}

    def node(slot: str, path: str, value: Any) -> Node:
        if slot in storage.slots:
            return _like_leaf(encoder, contents, numbers[path], value, f"{where}/{slot}/{path}")
        return encoder.value(value, f"{where}/{slot}/{path}", contents.devices[numbers[path]])

    def described(slot: str, values: Any) -> dict[str, Any]:
        if type(values) is dict and values.keys() <= numbers.keys():
            return {"leaves": {path: node(slot, path, value) for path, value in values.items()}}
        return {"value": encoder.value(values, f"{where}/{slot}", contents.home)}

    return {
        "optimizer": layout.optimizers.get(name),
        "rules": storage.loose,
        "leaves": list(numbers),
        "count": encoder.tensor(contents.counts[name], f"{where}/{COUNT}"),
        "slots": {slot: described(slot, values) for slot, values in slots_of(contents, name).items()},
    }


def _loss(encoder: Encoder, contents: Contents, key: Any) -> dict[str, Any]:
    names = () if key is None else (key,) if isinstance(key, str) else key
    where = "/".join((_PREFIX, "loss_scale", *names))
    state = contents.scales[key]._asdict()
    return {"key": key} | {name: encoder.tensor(value, f"{where}/{name}") for name, value in state.items()}
