"""Calls a function on modules that are bound and guarded as for a loss, and notes whether it changed anything."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._base import internals
from .._base.containers import tensors_in
from .._base.interrupts import interruptible
from .._base.modes import is_differentiating, step_modes
from .._base.precision import Policy
from .._base.tensors import address
from .._modules.binding import Binding
from .._modules.mutable_value import split_tensors
from .._modules.saved import SavedContainers
from .._state.packed import PackedState
from .._state.unfilled import check_filled, is_unfilled
from .guard import ApplyGuard, unseen_write
from .loaded import Loaded
from .quick import QUIET_CALLS, may_be_quiet
from .result import own_result

_MOST_CALLS = 256
"""A function that makes more torch calls stays guarded. It takes long anyway, and has more ways to go."""


def guarded_call(
    packed: PackedState,
    policy: Policy,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    train: bool,
    averaged: bool,
    key: Hashable,
) -> Any:
    """`key` is the function's among the quiet calls, or None if it can't be told from others."""
    model = packed.layout.model
    with ExitStack() as stack:
        with step_modes():
            _refuse_derivative(packed)
            if is_unfilled(packed):
                check_filled(packed, tensors_in((args, kwargs)))
            binding = stack.enter_context(Binding(model))
            stack.callback((containers := SavedContainers.of(model.sites)).restore)
            replacements, first_hook = binding.replacements, RemovableHandle.next_id
            loaded = Loaded(packed, policy, replacements.parameters, averaged)
            params, guard = binding.bind(loaded.weights, loaded.buffers, internals.copy_on_write), loaded.guard()
        with torch.no_grad(), guard:  # a module's own `train` may merge weights
            for module in (entry for entry in model.entries if isinstance(entry, nn.Module)):
                module.train(train)
        versions, writes = replacements.versions(), list(map(internals.writes, guard.weights))
        count = replacements.quiet_calls.pop(key, 0)

        result = interruptible(loaded.run, guard, fn, params, args, kwargs)

        if guard.pending_error:
            raise guard.pending_error
        if (now := list(map(internals.writes, guard.weights))) != writes and not guard.saw_reshape_in_place:
            raise unseen_write(list(compress(model.index.paths, map(operator.ne, writes, now))))
        own = own_result(result, model, guard.addresses)
        has_changed = replacements.versions() != versions or RemovableHandle.next_id != first_hook
        if key and own is result and not has_changed and not containers.changed():
            private = [*split_tensors(loaded.buffers)[0].values(), *binding.substitutes.values()]
            if _was_quiet(guard, private, result) and may_be_quiet(fn, [*args, *kwargs.values()], model, loaded):
                replacements.quiet_calls[key] = min(count + 1, QUIET_CALLS)
        return own


def _was_quiet(guard: ApplyGuard, private: Sequence[Tensor], result: Any) -> bool:
    """Whether the call was short, and neither changed nor returned a weight or one of its `private` copies."""
    if guard.calls > _MOST_CALLS or guard.saw_escape or guard.saw_reshape_in_place:
        return False
    if any(map(internals.writes, private)) or any(weight.requires_grad for weight in guard.weights):
        return False
    return {*guard.written, *map(address, tensors_in(result, objects=True))}.isdisjoint(map(address, private))


def _refuse_derivative(packed: PackedState) -> None:
    if is_differentiating() and any(
        isinstance(weight, Tensor) and (weight.requires_grad or internals.level_of(weight) > 0)
        for weight in packed.stored_weights()
    ):
        raise RuntimeError(
            "step.apply records no graph, so the derivative through this state's weights would be lost. Use "
            "`with ftrain.bind(state) as model`."
        )
