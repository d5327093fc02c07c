"""`step.init(state)`: what carries over from a state to another optimizer, or to modules that have changed."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from torch import Tensor

from .._base import internals
from .._base.paths import join
from .._distributed.gathering import as_given
from .._modules.model import RELEASED, Model, read_model
from .._optim_core.fused_chain import COUNT, STEP
from .._state.layout import Layout
from .._state.named import absorb, export
from .._state.packed import PackedState
from .._state.sharding import assign
from .._state.train_state import TrainState

_AVERAGES = ("ema", "lookahead")
"""The rules whose slots depend on the weights alone, and so outlast any optimizer."""
_FALSE_FRIENDS = {"rmsprop", "sgd"}
"""Each has a `momentum_buffer`, but rmsprop's is of normalised gradients."""


class Carried:
    """A state, with its modules read again for their structure, flags and modes. The values stay the state's."""

    def __init__(self, state: TrainState) -> None:
        self.state, self.old = state, state._current()
        before, self.weights = self.old.layout.model, as_given(self.old.layout, self.old.weights(), "step.init")
        plain = {i: _still_own(before, i, self.weights[i]) for i in before.entries if isinstance(i, int)}
        self.model, self.given, self.buffers = read_model(before.given(plain))
        self.numbers = self._old_numbers(before)
        self.dtypes, self.fixed = [tensor.dtype for tensor in self.given], set[int]()
        for i, j in self.numbers.items():
            if i not in self.model.owners:
                self.dtypes[i] = self.old.layout.leaves[j].given
                self.fixed |= {i} if self.old.layout.leaves[j].fixed else set()
            elif getattr(self.given[i], RELEASED, False):
                self.fixed |= set() if self.given[i].requires_grad else {i}
                self.given[i] = self.weights[j]
            if (original := before.original_tensors.get(j)) is not None:
                self.model.original_tensors[i] = original
        self.model = replace(self.model, shapes=tuple(tensor.shape for tensor in self.given))  # a released one has none
        paths = {id(site.module): site.path for site in self.model.sites}
        moved = {site.path: paths[id(site.module)] for site in before.sites if id(site.module) in paths}
        for path, buffer in self.old.buffers.items():
            owner, _, name = path.rpartition(".")
            if owner in moved:
                self.buffers[join(moved[owner], name)] = buffer

    def values(self, layout: Layout) -> list[Tensor]:
        """The weights to start from. One that is frozen only now is copied, since the old state may be donated."""
        values = list(self.given)
        for i, j in self.numbers.items():
            is_newly_frozen = i not in layout.partitions_of and j not in self.old.frozen
            values[i] = self.weights[j].clone() if is_newly_frozen else self.weights[j]
        return values

    def into(self, new: PackedState) -> PackedState:
        """Fresh contents, with the optimizer state, scales and counts that still fit."""
        old, layout = self.old, new.layout
        paths = {layout.paths[i]: old.layout.paths[j] for i, j in self.numbers.items()}
        opt_state, before = export(new, "opt_state"), self.state.opt_state
        for name, slots in opt_state.items():
            if name in before:
                slots[COUNT] = before[name][COUNT]
            others = sorted(before, key=lambda other: other != name)
            own = _optimizer_kinds(layout, name)
            alike = [
                before[other]
                for other in others
                if _optimizer_kinds(old.layout, other) == own
                and {old.layout.optimizers.get(other), layout.optimizers.get(name)} != _FALSE_FRIENDS
            ]
            (_carry_whole if own else _carry_by_leaf)(slots, alike, paths)
            _carry_averages(slots, [before[other] for other in others], paths)
        new = absorb(layout, replace(new, unpacked_slots={}), {"opt_state": opt_state}).safe_to_return(new, spent=True)
        if layout.dynamic and old.layout.dynamic and old.scalar_device == new.scalar_device:
            scales = {key: old.scales.get(key, old.scales.get(None, own)) for key, own in new.scales.items()}
            new = replace(new, scales=scales)
        return replace(new, calls=old.calls, seed=old.seed)

    def _old_numbers(self, before: Model) -> dict[int, int]:
        """For each leaf that is still there. A parameter is known by its module and name, not by its path."""
        by_owner = {(id(site.module), name): i for site in before.sites for name, i in site.params.items()}
        by_path = {path: i for i, path in enumerate(before.index.paths)}
        numbers = {}
        for i, tensor in enumerate(self.given):
            site, name = self.model.owners.get(i, (None, ""))
            j = by_owner.get((id(site.module), name)) if site else by_path.get(self.model.index.paths[i])
            if j is not None and (tensor.shape == self.weights[j].shape or getattr(tensor, RELEASED, False)):
                numbers[i] = j
        return numbers


def _still_own(model: Model, i: int, value: Tensor) -> Tensor:
    """A plain leaf that is also a module's parameter stays tied to it."""
    if i not in model.owners:
        return value
    site, name = model.owners[i]
    own = internals.parameter_table(site.module).get(name)
    return value if own is None else own


def _optimizer_kinds(layout: Layout, name: str) -> list[str]:
    return [kind for kind in layout.storage[name].unfused_rules if kind not in _AVERAGES]


def _is_average(slot: str) -> bool:
    return slot.rpartition(".")[0] in _AVERAGES


def _carry_averages(slots: dict[str, Any], sources: list[dict[str, Any]], paths: dict[str, str]) -> None:
    for slot in filter(_is_average, slots):
        for path in sorted(slots[slot].keys() & paths.keys()):
            if holders := [source[slot] for source in sources if paths[path] in source.get(slot, ())]:
                assign(slots[slot][path], holders[0][paths[path]])


def _carry_by_leaf(slots: dict[str, Any], sources: list[dict[str, Any]], paths: dict[str, str]) -> None:
    """A leaf keeps a rule's slots if one old partition has all of them for it. Its own count goes with them."""
    by_rule = defaultdict(set)
    for slot in slots.keys() - {COUNT}:
        if not _is_average(slot):
            by_rule[slot.rpartition(".")[0]].add(slot)
    for path in sorted(slots[STEP].keys() & paths.keys()):  # in one order on every rank
        holders = [source for source in sources if paths[path] in source[STEP]]
        found = {rule: next((own for own in holders if needed <= own.keys()), None) for rule, needed in by_rule.items()}
        if None in found.values():
            continue
        for rule in sorted(found):
            for slot in sorted(by_rule[rule]):
                assign(slots[slot][path], (found[rule] or {})[slot][paths[path]])


def _carry_whole(slots: dict[str, Any], sources: list[dict[str, Any]], paths: dict[str, str]) -> None:
    """Rules that see whole leaves may keep anything, so they keep it only over the very same leaves."""
    for source in sources:
        if list(source[STEP]) == list(slots[STEP]) == [paths.get(path) for path in slots[STEP]]:
            kept = {slot: value for slot, value in slots.items() if slot == COUNT or _is_average(slot)}
            slots.clear()
            slots.update({slot: value for slot, value in source.items() if not _is_average(slot)} | kept)
            return
