"""Warns of an auxiliary loss that an `autograd.Function` injects in the backward pass, with a gradient of 1.

Such a gradient misses the loss scale and the microbatch's weight, which reach every other gradient through the loss.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .._base.errors import warn
from .._base.graph import nodes_beneath

WATCHED_PASSES = 2
"""Only a loss's first backward passes are watched. The first of several microbatches may have a weight of 1."""


@contextmanager
def watch_for_injected_loss(loss: Tensor, cotangent: Tensor) -> Iterator[None]:
    """Wrap a backward pass. It waits for the device only if a custom function gives a scalar input a gradient."""
    found: list[tuple[str, Tensor]] = []
    with ExitStack() as hooks:
        for node in nodes_beneath([loss.grad_fn]):
            if issubclass(type(node), BackwardCFunction) and len(node.next_functions) > 1:
                hook = partial(_note_scalar_grads, found, type(node).__name__.removesuffix("Backward"))
                hooks.enter_context(node.register_hook(hook))
        yield
    if name := next((name for name, grad in found if not grad.is_meta and grad == 1 and cotangent != 1), None):
        warn(
            f"{name} injects an auxiliary loss with a gradient of 1, but the loss scale and the microbatch's weight "
            f"give the main loss a gradient of {cotangent.item():g}. So the auxiliary loss has the wrong weight. Add "
            "it to the loss that you return, or set the injected gradient from loss.register_hook."
        )


def _note_scalar_grads(found: list[tuple[str, Tensor]], name: str, given: Sequence[Any], got: Sequence[Any]) -> None:
    if any(grad is not None and grad.numel() > 1 for grad in got):
        found.extend((name, grad) for grad in given if grad is not None and grad.numel() == 1)
