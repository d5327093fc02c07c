"""Chooses the path of a call of `step.apply`."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._base.errors import describe
from .._base.interrupts import defer_sigint
from .._base.modes import is_transformed, step_modes
from .._base.precision import Policy
from .._modules.quick_binding import NOT_RUN
from .._modules.reservations import active, lock
from .._state.packed import PackedState
from .._state.train_state import TrainState, check_state
from .guarded import guarded_call
from .quick import QUIET_CALLS, QuickCall

_EDITABLE = frozenset({"params", "buffers", "opt_state"})


def apply(
    open_state: Callable[[TrainState], tuple[PackedState, object]],
    policy: Policy,
    state: TrainState,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    train: bool,
    averaged: bool,
) -> Any:
    """`open_state` checks a state and its modules, and returns first its values in the step's precision."""
    code = fn if fn is operator.call else getattr(fn, "__code__", None)
    key, options = (code, train, *map(type, args), *kwargs, *map(type, kwargs.values())), (id(policy), train, averaged)
    may_be_quick = type(state) is TrainState and _EDITABLE.isdisjoint(state._named) and not is_transformed()
    if may_be_quick and (quick := state._applied.get(options)) and quick.quiet_calls.get(key) == QUIET_CALLS:
        if (result := quick(fn, args, kwargs)) is not NOT_RUN:
            return result
        state._applied.pop(options, None)
    check_state(state, "step.apply")
    if not callable(fn):
        raise TypeError(f"step.apply takes a function (params, *args) after the state, not {describe(fn)}.")
    with lock, step_modes():
        packed, quick = open_state(state)[0], None
        replacements = packed.layout.model.caches.get("replacements")
        is_quiet = may_be_quick and not active and replacements and replacements.quiet_calls.get(key) == QUIET_CALLS
        if is_quiet and QuickCall.is_possible(packed):
            quick = state._applied[options] = QuickCall(packed, policy, train, averaged)
    if quick and (result := quick(fn, args, kwargs)) is not NOT_RUN:
        return result
    with defer_sigint():
        return guarded_call(packed, policy, fn, args, kwargs, train, averaged, key if code else None)
