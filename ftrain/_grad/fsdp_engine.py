"""Differentiates a forward pass of a `fully_shard` model, with `backward()` as a plain loop does.

There is no guard. The loss computes with gathered copies, so it can't reach the state's weights by way of a module.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base import internals
from .._base.errors import listing, warn
from .._base.graph import leaves_beneath
from .._base.interrupts import interruptible
from .._base.profiling import phase
from .._modules.fully_sharded import FullySharded
from .engines import Differentiated, cotangent_of
from .errors import UnsupportedLossError
from .forward import Forward
from .weight_check import WeightCheck

CALLED_BACKWARD = "loss_fn called backward(). A step differentiates only the loss that is returned: add the term to it."


def by_fsdp(
    watching: Callable[[bool], AbstractContextManager[None]],
    ranks: int,
    is_weighted: bool,
    forward: Forward,
    weights: Sequence[Tensor],
    wrt: Sequence[int],
    scale: Tensor,
) -> Differentiated:
    """The gradients of FSDP2's leaves are this rank's shards of the sum over `ranks`. The others are its own."""
    fsdp, paths = forward.model.fsdp, forward.model.index.paths
    assert fsdp
    with phase("bind"):
        leaves = forward.leaves.for_autograd(weights, wrt)
        forward.bind(weights, leaves, for_autograd=True)
        held = [fsdp.params[i].sharded if i in fsdp.params else leaf for i, leaf in enumerate(forward.protected)]
    with WeightCheck(paths, held, None, True):
        with watching(False), torch.enable_grad():
            loss, aux = forward.call(None)
        if any(leaf.grad is not None for leaf in map(held.__getitem__, wrt)):
            raise UnsupportedLossError(CALLED_BACKWARD)
        if loss is None or not loss.requires_grad:
            return loss, aux, {}
        found = leaves_beneath(loss)[0]
        forward.refuse_originals(found)
        if read := {paths[i]: held[i] for i in fsdp.params if id(held[i]) in found}:
            _allow_shards(read, is_weighted)
        own = {id(param.whole) for param in fsdp.params.values()} | set(map(id, held))
        foreign = [(leaf, leaf.grad) for key, leaf in found.items() if key not in own]
        try:
            for leaf, _ in foreign:
                leaf.grad = None
            with phase("backward"), watching(True):  # FSDP2 divides by the number of ranks
                interruptible(internals.run_backward, loss, cotangent_of(loss, scale * ranks), None)
        finally:
            for leaf, grad in foreign:
                leaf.grad = grad
    others = {i: grad / ranks for i, leaf in leaves.items() if (grad := leaf.grad) is not None}
    return loss, aux, others | reduced_grads(fsdp, weights)


def _allow_shards(read: dict[str, Any], is_weighted: bool) -> None:
    """For the sharded parameters that the loss uses directly. Their gradients go round FSDP2's reduction."""
    subject = (
        f"The loss reads {listing(read)} outside its module's forward pass, and FSDP2 doesn't reduce that gradient."
    )
    if is_weighted:
        raise UnsupportedLossError(f"{subject} So batch_weight can't weigh it. Compute the term in the module.")
    warn(f"{subject} It is right only for a term that is the same on all ranks, such as a penalty on the weights.")
    for leaf in read.values():
        leaf.register_hook(partial(_placed_like, leaf.placements))


def _placed_like(placements: Any, grad: Any) -> Tensor:
    return grad.redistribute(placements=placements)


def reduced_grads(fsdp: FullySharded, weights: Sequence[Tensor]) -> dict[int, Tensor]:
    """What FSDP2 has left on the shards that it was lent."""
    grads: dict[int, Any] = {i: param.sharded.grad for i, param in fsdp.params.items()}
    return {i: grad.to_local().reshape(weights[i].shape) for i, grad in grads.items() if grad is not None}
