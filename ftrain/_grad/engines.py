"""The two ways to differentiate a forward pass. Each gives the scaled gradients of the leaves that were reached."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from .._base.errors import listing
from .._base.interrupts import interruptible
from .._base.modes import is_differentiating, is_transformed, loss_under_autograd
from .._base.tensors import alias, to_device_async
from .forward import Forward
from .guard import UnsupportedLossError


class Sink(Protocol):
    """Takes some gradients as the backward pass finishes them, so that they are never all in memory."""

    def begin_backward(self, expected: Collection[int]) -> Collection[int]:
        """Which of the leaves that may get a gradient it takes."""

    def take(self, i: int, grad: Tensor) -> None: ...


def by_func(forward: Forward, weights: Sequence[Tensor], wrt: Sequence[int], scale: Tensor) -> dict[int, Tensor]:
    """`torch.func.vjp`. Unlike `torch.func.grad`, it can free the graph as it goes, and can run outside autocast."""
    reached = set()

    def notice(i: int, grad: Tensor | None) -> None:
        if grad is not None:
            reached.add(i)

    def function(*leaves: Tensor) -> Tensor:
        for i, leaf in zip(wrt, leaves):
            leaf.register_hook(partial(notice, i))  # vjp gives an unreached leaf zeros, like any other
        loss = forward(weights, dict(zip(wrt, leaves)))
        return scale.new_zeros(()) if loss is None else loss

    is_nested = is_transformed()
    with torch.enable_grad():
        loss, pull_back, *_ = torch.func.vjp(function, *(alias(weights[i]) for i in wrt))
    if forward.loss is None:
        return {}
    keep = is_nested and is_differentiating()
    if not keep and (plain := torch.func.debug_unwrap(loss)).grad_fn:  # it closes over something that requires grad
        _refuse_own_parameters(forward, _explore(plain)[0])
    grads = interruptible(
        pull_back, to_device_async(scale, loss.device).to(loss.dtype), retain_graph=keep, create_graph=keep
    )
    return {i: grad for i, grad in zip(wrt, grads) if i in reached}


def by_autograd(
    forward: Forward, weights: Sequence[Tensor], wrt: Sequence[int], scale: Tensor, sink: Sink | None = None
) -> dict[int, Tensor]:
    """Plain autograd, on leaves that nobody else has."""
    leaves = {
        i: nn.Parameter(alias(weights[i])) if i in forward.own else alias(weights[i]).requires_grad_() for i in wrt
    }
    with torch.enable_grad(), loss_under_autograd():
        loss = forward(weights, dict(leaves))
    if spoiled := [forward.model.index.paths[i] for i, leaf in leaves.items() if leaf.grad is not None]:
        raise UnsupportedLossError(
            f"loss_fn called backward(), which left gradients on {listing(spoiled)}. A step differentiates only the "
            "loss that is returned: add the term to it, or use torch.autograd.grad for an inner derivative."
        )
    if loss is None or not loss.requires_grad:
        return {}
    found, has_custom_backward = _explore(loss)
    _refuse_own_parameters(forward, found)
    inputs = {
        i: leaf for i, leaf in leaves.items() if leaf.requires_grad and (has_custom_backward or id(leaf) in found)
    }
    # Given edges instead of tensors, autograd keeps function modes on, so a recomputation repeats the forward pass.
    start, cotangent = [get_gradient_edge(loss)], [to_device_async(scale, loss.device).to(loss.dtype)]
    if sink:
        for i in sink.begin_backward(inputs):
            inputs[i].register_post_accumulate_grad_hook(partial(_on_grad_ready, sink, i))
    if has_custom_backward or sink:
        # A reentrant checkpoint hides its leaves from autograd.grad. Only backward() reaches them.
        private = {id(leaf) for leaf in inputs.values()}
        foreign = {key: leaf for key, leaf in (found | forward.guard.unrecorded).items() if key not in private}
        watching = nullcontext() if sink else forward.guard  # a sink refills the weights' memory itself
        with _preserve_grads(foreign), forward.widening(), watching, forward.guard.recomputation():
            interruptible(torch.autograd.backward, start, cotangent)
            _refuse_own_parameters(forward, {key: leaf for key, leaf in foreign.items() if leaf.grad is not None})
        grads = [leaf.grad for leaf in inputs.values()]
    else:
        edges = list(map(get_gradient_edge, inputs.values()))
        with forward.widening():
            grads = interruptible(torch.autograd.grad, start, edges, cotangent, allow_unused=True) if edges else []
    return {i: grad for i, grad in zip(inputs, grads) if grad is not None}


def _on_grad_ready(sink: Sink, i: int, leaf: Tensor) -> None:
    grad, leaf.grad = leaf.grad, None
    if grad is not None:
        sink.take(i, grad.to_dense())


@contextmanager
def _preserve_grads(foreign: dict[int, Tensor]) -> Iterator[None]:
    """Leaves the `.grad` of the user's own tensors as it was."""
    before = {key: leaf.grad for key, leaf in foreign.items()}
    try:
        for leaf in foreign.values():
            leaf.grad = None
        yield
    finally:
        for key, leaf in foreign.items():
            leaf.grad = before[key]


def _explore(loss: Tensor) -> tuple[dict[int, Tensor], bool]:
    """The leaves of a graph by id, and whether part of its backward pass is written in Python."""
    pending: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen, leaves, has_custom_backward = set(pending), {} if pending else {id(loss): loss}, False
    while pending:
        node = pending.pop()
        if isinstance(node, BackwardCFunction):
            has_custom_backward = True
        elif hasattr(node, "variable"):
            leaves[id(node.variable)] = node.variable
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                pending.append(child)
    return leaves, has_custom_backward


def _refuse_own_parameters(forward: Forward, leaves: dict[int, Tensor]) -> None:
    originals = dict(forward.model.original_tensors) | forward.own
    if stale := [forward.model.index.paths[i] for i in sorted(originals) if id(originals[i]) in leaves]:
        raise UnsupportedLossError(
            f"The loss uses the original {listing(stale)} through a reference taken before the step, such as a global "
            "or a list of parameters. That holds the first weights, and its gradient would be lost. Read it from the "
            "params that loss_fn is given, or detach() it if the first weights are what you mean."
        )
