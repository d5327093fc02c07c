"""`load(..., only_weights=selector)`: a checkpoint's weights and buffers in a state that otherwise stays as it is."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import tree
from .._base import internals
from .._base.errors import listing
from .._base.paths import Index, by_path, join
from .._base.selectors import Selector, check_selector, select
from .._base.tensors import real
from .._distributed.process_groups import ProcessGroups
from .._state.packed import HALF, WEIGHTS, PackedState
from .container import Reader
from .description import buffer_names, slots_of
from .match import Match
from .restore import checked, read_buffers, read_frozen, read_weights
from .values import outline

_AVERAGES = ("ema.average", "lookahead.slow", "z")
"""Slots that are known to start as the weights. Where those are all zeros, the values can't tell."""


def weights_alone(
    reader: Reader, like: PackedState, selector: Selector, process_groups: ProcessGroups | None
) -> PackedState:
    chosen = _chosen(reader, like, selector)
    if process_groups:
        process_groups.agree({"what only_weights takes": sorted(chosen[0] | chosen[1])})
    match = Match(reader, like, chosen)
    flat_buffers = {group: dict(own) for group, own in like.flat_buffers.items()}
    for group, own in flat_buffers.items():
        if not match.weights.keys().isdisjoint(group.leaf_ids):
            own[WEIGHTS] = read_weights(match, group)
            own.pop(HALF, None)
    new = replace(
        like,
        flat_buffers=flat_buffers,
        unpacked_slots=dict(like.unpacked_slots),
        frozen=read_frozen(match),
        buffers=read_buffers(match),
    )
    _restart_copies(like, checked(match, new), process_groups)
    return new.safe_to_return(like)


def _chosen(reader: Reader, like: PackedState, selector: Selector) -> tuple[set[str], set[str]]:
    """The paths of the leaves and of the buffers. A pytree of bools takes the buffers under its true branches."""
    check_selector(selector, "only_weights")
    index, buffers = like.layout.model.index, _buffers(reader, like)
    weights = [like.layout.as_dtensor(i, weight) for i, weight in enumerate(like.weights())]
    flags = by_path(selector)
    if all(isinstance(flag, bool | np.bool_) for flag in flags.values()):
        leaves = select(selector, index, weights, "only_weights")
        branches = tuple(f"{prefix}." if prefix else "" for prefix, flag in flags.items() if flag)
        taken = {path for path in buffers if path.startswith(branches)}
    else:
        names, paths = buffer_names(like), list(buffers)
        every = (*index.names, *(tuple(names.get(path, [path])) for path in paths))
        both = Index(tree.structure([0] * len(every)), tuple(range(len(every))), every)
        numbers = select(selector, both, [*weights, *buffers.values()], "only_weights")
        leaves = {i for i in numbers if i < len(weights)}
        taken = {paths[i - len(weights)] for i in numbers - leaves}
    if not leaves and not taken:
        raise ValueError(f"only_weights takes none of {listing(index.paths)}. Correct the selector.")
    return {index.paths[i] for i in leaves}, taken


def _buffers(reader: Reader, like: PackedState) -> dict[str, Tensor]:
    """As with a `state_dict`, those that are not persistent stay out: they follow from the new model's settings."""
    buffers, model = dict(like.buffers), like.layout.model
    modules = {site.path for site in model.sites}
    for entry in reader.description["buffers"]:
        path = entry["names"][0]
        if entry["changed"] and entry["value"] and path not in model.buffer_ties and path.rpartition(".")[0] in modules:
            buffers.setdefault(path, outline(reader, entry["value"]))
    passing = {join(site.path, name) for site in model.sites for name in vars(site.module)[internals.MODULE_TABLES[3]]}
    return {path: buffer for path, buffer in buffers.items() if path not in passing}


def _restart_copies(old: PackedState, new: PackedState, process_groups: ProcessGroups | None) -> None:
    """A slot that is a copy of the weights, as a new average is, must not pull the loaded ones back to the old."""
    layout, before, after = old.layout, old.weights(), new.weights()
    for name, members in layout.members.items():
        numbers = {layout.paths[i]: i for i in members}
        for slot, values in slots_of(old, name).items():
            if slot in layout.storage[name].scalars or not _is_copy(slot, values, numbers, before, process_groups):
                continue
            if name in new.unpacked_slots:
                copies = {
                    path: after[i] if values[path].is_complex() else real(after[i]) for path, i in numbers.items()
                }
                new.unpacked_slots[name] = new.unpacked_slots[name] | {slot: tree.map(torch.clone, copies)}
            for own in new.flat_buffers.values():
                if (name, slot) in own:
                    own[name, slot] = own[WEIGHTS].copy()


def _is_copy(
    slot: str, values: Any, numbers: dict[str, int], weights: list[Tensor], process_groups: ProcessGroups | None
) -> bool:
    def are_equal(value: Any, weight: Tensor) -> bool:
        is_alike = isinstance(value, Tensor) and (real(value).dtype, value.device) == (weight.dtype, weight.device)
        return is_alike and torch.equal(real(value), weight)

    def anywhere(flag: bool) -> bool:
        return bool(process_groups.agree({"the slot": slot}, [flag])[0]) if process_groups else flag

    if not isinstance(values, dict) or values.keys() != numbers.keys():
        return False
    if anywhere(not all(are_equal(values[path], real(weights[i])) for path, i in numbers.items())):
        return False
    return slot in _AVERAGES or anywhere(any(weights[i].any() for i in numbers.values()))
