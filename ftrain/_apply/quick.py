"""Calls a function that has changed nothing so far: unguarded, on modules that are set up once for each state."""

import gc
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from torch import nn

from .._base import internals
from .._base.modes import NO_CONTEXT
from .._base.precision import Policy
from .._base.tensors import address
from .._modules.buffers import OVERWRITTEN
from .._modules.model import Model
from .._modules.quick_binding import NOT_RUN, QuickBinding
from .._state.packed import PackedState
from .._state.slots import HALF, WEIGHTS
from .guard import UnguardedParameter, unseen_write
from .loaded import Loaded
from .result import own_result

QUIET_CALLS = 4
"""After this many guarded calls that changed nothing, a function takes this path."""


class QuickCall:
    """One state's modules, in one mode. A write to a weight is found afterwards, from the version counters."""

    def __init__(self, packed: PackedState, policy: Policy, train: bool, averaged: bool) -> None:
        self.model = model = packed.layout.model
        self.averaged = averaged
        replacements = model.caches["replacements"]
        self.quiet_calls: dict[Hashable, int] = replacements.quiet_calls
        self.loaded = loaded = Loaded(packed, policy, replacements.parameters, averaged)
        for weight in loaded.weights if not loaded.is_half else ():
            if type(weight) is nn.Parameter:
                weight.__class__ = UnguardedParameter
        self.binding = QuickBinding(model, replacements, loaded.weights, loaded.buffers, train)
        self.is_plain = not (loaded.is_half or loaded.upcast_dtypes)
        self.root = model.entries[0] if model.treespec.is_leaf() and model.sites else None
        flat = [g for g, by_key in packed.flat_buffers.items() if all(b.flat is not None for b in by_key.values())]
        followers = {i for group in flat for i in group.leaf_ids[1:]} if not averaged else set()
        self.leaf_ids = [i for i in range(len(loaded.weights)) if i not in followers]
        """One leaf for each version counter. The views of a flat buffer have one between them."""
        self.tensors = [*map(loaded.weights.__getitem__, self.leaf_ids), *loaded.buffers.values()]
        self.addresses = set(map(address, self.tensors[: len(self.leaf_ids)])) - {0}

    @staticmethod
    def is_possible(packed: PackedState) -> bool:
        layout, caches = packed.layout, packed.layout.model.caches
        has_more = layout.shard_specs or layout.mutable or OVERWRITTEN in caches
        return not has_more and packed.buffers.keys() <= caches["replacements"].buffer_slots.keys()

    def follow(self, packed: PackedState) -> bool:
        """Serve the state that a donated step has written over this one's weights, if nothing else differs."""
        old = self.loaded.packed
        if self.averaged or packed.layout is not old.layout or (packed.buffers and packed.buffers is not old.buffers):
            return False
        pairs = zip(packed.flat_buffers.values(), old.flat_buffers.values())
        self.loaded.packed = packed
        return packed.frozen is old.frozen and all(
            a.get(key) is b.get(key) for a, b in pairs for key in (WEIGHTS, HALF)
        )

    def __call__(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """`NOT_RUN` if the modules have changed since this was made, or are bound."""
        before = list(map(internals.version, self.tensors))
        result = self.binding.call(self._run, fn, args, kwargs)
        if (after := list(map(internals.version, self.tensors))) != before:
            self.quiet_calls.clear()
            self.quiet_calls = {}  # its buffers may have changed, so this object serves no more
            if written := list(compress(self.leaf_ids, map(operator.ne, before, after))):
                groups = [group.leaf_ids for group in self.loaded.packed.flat_buffers if group.leaf_ids[0] in written]
                raise unseen_write([self.model.index.paths[i] for i in sorted(set(written).union(*groups))])
        return result if result is NOT_RUN else own_result(result, self.model, self.addresses)

    def _run(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        loaded, was_enabled = self.loaded, torch.is_grad_enabled()
        params = self.model.given(loaded.weights) if self.root is None else self.root
        if not self.is_plain or internals.is_any_autocast_enabled():
            return loaded.run(loaded.guard() if loaded.is_half else NO_CONTEXT, fn, params, args, kwargs)
        try:
            internals.set_grad_enabled(False)
            return fn(params, *args, **kwargs)
        finally:
            internals.set_grad_enabled(was_enabled)


def may_be_quiet(fn: Any, args: Sequence[Any], model: Model, loaded: Loaded) -> bool:
    """False if what a call does may well depend on a function or a string that it is given, or on a `train` method."""
    values = [
        *args,
        *(getattr(fn, "__defaults__", None) or ()),
        *gc.get_referents(*getattr(fn, "__closure__", None) or ()),
    ]
    if any(isinstance(value, str) or (callable(value) and not isinstance(value, nn.Module)) for value in values):
        return False
    has_versions = not any(tensor.is_inference() for tensor in loaded.weights)
    return has_versions and all(type(site.module).train is nn.Module.train for site in model.sites)
