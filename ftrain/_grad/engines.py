"""The two ways to differentiate a forward pass. Each returns the loss, `aux`, and the reached leaves' gradients."""

from __future__ import annotations

import math
import operator
import re
import types
from collections.abc import Collection, Sequence
from functools import partial
from itertools import compress, repeat
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from .._base import internals
from .._base.errors import listing
from .._base.graph import leaves_beneath
from .._base.interrupts import interruptible
from .._base.modes import NO_CONTEXT, in_autograd_loss
from .._base.profiling import phase
from .._base.tensors import alias, to_device_async
from .autograd_guard import AutogradGuard, sum_of_grads
from .errors import NeedsAutograd, NeedsGuard, UnsupportedLossError, original_was_used
from .forward import Forward, ForwardPlan
from .func_guard import FuncGuard
from .injected import WATCHED_PASSES, watch_for_injected_loss
from .leaves import ConstantCache
from .untracked import UntrackedGraphs
from .weight_check import WeightCheck, WeightSnapshot

Differentiated: TypeAlias = tuple[Tensor | None, Any, dict[int, Tensor]]
_grad, _requires_grad = operator.attrgetter("grad"), operator.attrgetter("requires_grad")


class Sink(Protocol):
    """Takes some gradients as the backward pass finishes them, so that they are never all in memory."""

    refills_weights: bool
    """Whether the sink writes to the weights' memory during a pass, and needs the same leaves tracked on every rank."""

    def begin_backward(self, expected: Collection[int]) -> Collection[int]:
        """Given the leaves that may get a gradient, return those whose gradients the sink takes."""

    def take(self, i: int, grad: Tensor) -> None: ...


def by_func(
    forward: Forward, weights: Sequence[Tensor], wrt: Sequence[int], scale: Tensor, can_fall_back: bool
) -> Differentiated:
    """`torch.func.vjp`. Unlike `torch.func.grad`, it can free the graph as it goes, and can run outside autocast."""
    reached, results = set[int](), list[Any]()
    untracked = UntrackedGraphs(forward.originals()) if forward.is_eager else None

    def notice(i: int, grad: Tensor | None) -> None:
        if grad is not None:
            reached.add(i)

    def function(*leaves: Tensor) -> Tensor:
        with phase("bind"):
            for i, leaf in zip(wrt, leaves):
                leaf.register_hook(partial(notice, i))  # vjp gives an unreached leaf zeros, like any other
            inputs = forward.bind(weights, dict(zip(wrt, leaves)), for_autograd=False)
        if untracked:
            untracked.tracked = leaves[0]
        guard = FuncGuard(
            forward.protected, forward.model.index.paths, inputs, forward.upcast, can_fall_back, untracked
        )
        loss, aux = forward.call(guard)
        if forward.plan.has_node_hooks is None and forward.is_eager:
            if forward.find_node_hooks(dict(zip(wrt, leaves))):
                raise NeedsAutograd("puts a hook on a weight's accumulator node")
            forward.plan.has_node_hooks = False
        results.extend([loss is not None, aux])
        return scale.new_zeros(()) if loss is None else guard.checked_tensor(loss)

    primals = [untracked.mark_primal(alias(weights[i])) if untracked else alias(weights[i]) for i in wrt]
    try:
        with torch.set_grad_enabled(untracked is None):
            loss, pull_back, *_ = torch.func.vjp(function, *primals)
    finally:
        if untracked:
            untracked.unmark()
    has_loss, aux = results
    if not has_loss:
        return None, aux, {}
    keep = forward.keeps_graph
    if not keep and not untracked and (plain := torch.func.debug_unwrap(loss)).grad_fn:
        forward.refuse_originals(leaves_beneath(plain)[0])
    with phase("backward"):
        grads = interruptible(pull_back, cotangent_of(loss, scale), retain_graph=keep, create_graph=keep)
    if untracked and untracked.used:
        raise original_was_used(dict.fromkeys(untracked.used))
    return loss, aux, {i: grad for i, grad in zip(wrt, grads) if i in reached}


def by_autograd(
    forward: Forward,
    weights: Sequence[Tensor],
    wrt: Sequence[int],
    scale: Tensor,
    sink: Sink | None,
    cache: ConstantCache | None,
) -> Differentiated:
    """Plain autograd, on leaves that nobody else has.

    The weights are protected by the guard or, where the first pass has shown that to be cheaper, by a snapshot.
    """
    plan, paths, shared = forward.plan, forward.model.index.paths, forward.shared
    is_refilled = sink is not None and sink.refills_weights
    with phase("bind"):
        if shared:
            forward.leaves.reused = shared.reused
        leaves = forward.leaves.for_autograd(weights, wrt if is_refilled else plan.tracked(wrt))
        inputs = forward.bind(weights, leaves, for_autograd=True, cache=cache)
        guard = AutogradGuard(forward.protected, paths, inputs, forward.upcast, plan.meets_inference_tensors)
        is_guarded = plan.needs_guard is not False or not forward.is_eager or bool(inputs.borrowed or inputs.detached)
        is_guarded |= bool(forward.kept or (shared and (shared.twins or shared.casts)))
        if not is_refilled and len(leaves) < len(forward.packed.layout.partitions_of):
            guard.on_inner_error = partial(_track_all_after, plan)
        is_first = plan.needs_guard is None and forward.is_eager
        may_be_compiled = forward.is_eager and (is_first or plan.has_custom_backward or plan.has_compiled_code)
        if may_be_compiled and forward.upcast:
            forward.upcast.masters.attach(forward.weights)
        has_snapshot = not is_guarded or (may_be_compiled and plan.snapshot_cost < math.inf)  # such code writes unseen
        check = WeightCheck(
            paths,
            forward.protected,
            WeightSnapshot(forward.packed, plan.frozen_rows) if has_snapshot else None,
            forward.is_eager and not is_refilled,
        )

    token, grads = in_autograd_loss.set(True), dict[int, Tensor]()
    try:
        with check, _through_shared_graph(forward, guard, leaves) if shared else NO_CONTEXT:
            loss, aux = _call(forward, guard, is_guarded, leaves)
            forward_calls = guard.calls
            if loss is not None and loss.requires_grad:
                if not is_guarded:
                    guard.were_modules_changed, guard.looks_at_all = forward.binding.changed, True
                with phase("backward"):
                    leaves = {i: leaves[i] for i in wrt} if len(leaves) > len(wrt) else leaves
                    twins = {~i: twin for i, twin in shared.twins.items() if i in leaves} if shared else {}
                    grads, plan.has_custom_backward = _backward(forward, guard, loss, scale, leaves | twins, sink)
                    for i in twins.keys() & grads.keys():
                        grads[~i] = sum_of_grads(grads.get(~i), grads.pop(i))  # type: ignore[assignment]
                ran_python = plan.has_custom_backward or guard.calls > forward_calls  # in the backward pass
                if ran_python or plan.has_compiled_code:
                    plan.needs_guard = True
                elif is_first:
                    plan.needs_guard = plan.snapshot_cost > forward_calls
            if guard.recast_a_constant:
                plan.needs_guard = True
                check.allow_new_memory()
            guard.check_arrays()
            check.trusts_versions = not guard.saw_reshape_in_place
    finally:
        in_autograd_loss.reset(token)
    return loss, aux, grads


def _through_shared_graph(forward: Forward, guard: AutogradGuard, leaves: dict[int, Tensor]) -> Any:
    if not (shared := forward.shared) or not shared.graph:
        return NO_CONTEXT
    guard.adopt(shared.graph.guard)
    guard.twins = {id(leaves[i]): twin for i, twin in shared.twins.items()}
    guard.casts = shared.casts
    return shared.graph.entered_from(forward.binding, guard)


def _track_all_after(plan: ForwardPlan, error: BaseException | None) -> NeedsGuard | None:
    """An inner derivative fails if it is by another loss's leaf, which is a constant. The next pass tracks that too."""
    while error and not re.search("does not require grad|non-empty inputs|cannot be empty", str(error)):
        error = error.__context__
    plan.tracks_all |= error is not None
    return NeedsGuard() if error else None


def _call(
    forward: Forward, guard: AutogradGuard, is_guarded: bool, leaves: dict[int, Tensor]
) -> tuple[Tensor | None, Any]:
    try:
        internals.set_grad_enabled(True)
        result = forward.call(guard if is_guarded else None)
    except Exception as error:
        if not forward.plan.meets_inference_tensors and "Inference tensors cannot be saved" in str(error):
            forward.plan.meets_inference_tensors = True
        elif is_guarded or not guard.on_inner_error(error):
            raise
        raise NeedsGuard from None
    finally:
        internals.set_grad_enabled(False)
    if set(map(type, map(_grad, leaves.values()))) != {types.NoneType}:
        spoiled = [forward.model.index.paths[i] for i, leaf in leaves.items() if leaf.grad is not None]
        raise UnsupportedLossError(
            f"loss_fn called backward(), which left gradients on {listing(spoiled)}. A step differentiates only the "
            "loss that is returned: add the term to it, or use torch.autograd.grad for an inner derivative."
        )
    return result


def _backward(
    forward: Forward, guard: AutogradGuard, loss: Tensor, scale: Tensor, leaves: dict[int, Tensor], sink: Sink | None
) -> tuple[dict[int, Tensor], bool]:
    """The gradients of `leaves`, and whether part of the backward pass is a custom `autograd.Function`.

    The key `~i` stands for the shared pass's twin of leaf `i`.
    """
    found, custom_nodes = leaves_beneath(loss)
    others = map(found.__getitem__, found.keys() - map(id, leaves.values()))
    # A reentrant checkpoint calls backward() itself. So may a hook on another leaf, which autograd.grad wouldn't run.
    may_hide_leaves = not custom_nodes <= {internals.COMPILED_NODE} or any(map(internals.gradient_hooks, others))
    forward.plan.has_compiled_code |= internals.COMPILED_NODE in custom_nodes
    if forward.plan.has_node_hooks is None and forward.is_eager:
        forward.plan.has_node_hooks = forward.find_node_hooks(leaves)
    may_hide_leaves |= bool(forward.plan.has_node_hooks)
    forward.refuse_originals(found)
    wrt = leaves
    if sink or not all(map(_requires_grad, leaves.values())):
        wrt = {i: leaf for i, leaf in leaves.items() if (may_hide_leaves or id(leaf) in found) and leaf.requires_grad}
    cotangent, keeps_graph = cotangent_of(loss, scale), bool(forward.shared and forward.shared.keeps_graph)
    guard.in_backward, guard.protects_weights = True, not (sink and sink.refills_weights)
    grads: Sequence[Any] = ()
    watch: Any = NO_CONTEXT
    if custom_nodes and forward.is_eager and forward.plan.watched_passes < WATCHED_PASSES:
        forward.plan.watched_passes += 1
        watch = watch_for_injected_loss(loss, cotangent)
    if may_hide_leaves or sink:
        for i in sink.begin_backward(wrt) if sink else ():
            wrt[i].register_post_accumulate_grad_hook(partial(_on_grad_ready, sink, i))
        with guard.preserve_grads(found.values()) as reached:
            with watch, guard, guard.forbid_swapped_weights():
                interruptible(internals.run_backward, loss, cotangent, None, keeps_graph)
            forward.refuse_originals(reached())
        grads = [leaf.grad for leaf in wrt.values()]
    elif wrt:
        with guard:
            grads = interruptible(internals.run_backward, loss, cotangent, tuple(wrt.values()), keeps_graph)
        if guard.saw_backward:  # a hook has replayed a gradient, which went to `.grad`
            direct = dict(zip(wrt, grads))
            wrt, grads = leaves, [sum_of_grads(direct.get(i), leaf.grad) for i, leaf in leaves.items()]
    return dict(compress(zip(wrt, grads), map(operator.is_not, grads, repeat(None)))), bool(custom_nodes)


def cotangent_of(loss: Tensor, scale: Tensor) -> Tensor:
    """A copy of the loss scale, since a hook may edit its gradient in place."""
    return to_device_async(scale, loss.device).to(loss.dtype, copy=True)


def _on_grad_ready(sink: Any, i: int, leaf: Tensor) -> None:
    grad, leaf.grad = leaf.grad, None
    if grad is not None:
        sink.take(i, grad.to_dense())
