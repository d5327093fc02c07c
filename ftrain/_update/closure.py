"""Evaluating the loss again within one update: for SAM's second gradient, and for an optimizer's closure."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import torch
from torch import Tensor

from .._base.modes import step_modes
from .._base.tensors import real, safe_sqrt, to_device_async
from .._optim_core.leafwise import Closure, Leaves
from .plan import gained
from .verdict import GradCheck, Request

Evaluate: TypeAlias = Callable[[Leaves], tuple[Tensor | None, Leaves]]
"""From master weights for some leaves to the loss and the scaled gradients, with the state's weights for the rest."""


class LateSkip(BaseException):
    """A closure found a value that isn't finite. It passes through the optimizer, whatever that catches."""

    def __init__(self, overflow: Tensor) -> None:
        self.overflow = overflow


def closure_for(verdict: GradCheck, loss: Tensor | None, evaluate: Evaluate, name: str) -> Closure:
    """The gradients that it gives are unscaled, clipped and checked, like those that `verdict` is on."""
    request = verdict.request

    @step_modes()
    def closure(weights: Leaves) -> tuple[Tensor | None, Leaves]:
        if not weights:
            return loss, {}
        moved_loss, grads = evaluate(weights)
        moved = GradCheck(request, grads, finite(moved_loss, request))
        if moved.found_inf:
            raise LateSkip(moved.overflow)
        return moved_loss, gained(moved, weights, moved.gain(name))

    return closure


def sam_gradients(request: Request, grads: Mapping[int, Tensor], evaluate: Evaluate) -> tuple[Leaves, list[Tensor]]:
    """The gradients with SAM's in place for the partitions that it wraps, and the second loss's flag."""
    packed = request.packed
    weights, scalar_device = packed.weights(), packed.scalar_device
    owners = {
        i: name for name in request.toggles if request.settings[name].partition.sam for i in packed.layout.members[name]
    }
    slopes, sizes = {}, {}
    for i in sorted(owners.keys() & grads.keys()):
        grad, toggle = (
            grads[i].to(weights[i].dtype) / to_device_async(request.scale, grads[i].device),
            _toggle(request, i),
        )
        sizes[i] = weights[i].abs() if request.settings[owners[i]].partition.sam.adaptive else None
        slope = grad if (size := sizes[i]) is None else grad * size
        slopes[i] = slope if toggle is None else torch.where(to_device_async(toggle, grad.device), slope, 0.0)
    if not slopes:
        return dict(grads), []
    norm = safe_sqrt(
        torch.stack([to_device_async(real(slope).square().sum(), scalar_device) for slope in slopes.values()]).sum()
    )
    # After an overflow nothing moves, so that the second pass overflows too, on a finite loss, and the scale backs off.
    is_finite = norm.isfinite()
    moved = {}
    for i in list(slopes):
        setting, slope = request.settings[owners[i]], slopes.pop(i)
        reach = to_device_async(setting.of(setting.partition.sam)["rho"] / (norm + 1e-12), slope.device).to(
            slope.dtype.to_real()
        )
        shift = slope * reach if (size := sizes.pop(i)) is None else slope * size * reach
        moved[i] = weights[i] + torch.where(to_device_async(is_finite, slope.device), shift, 0.0)
    loss, second = evaluate(moved)
    kept = {i: grad for i, grad in grads.items() if i not in owners}
    return kept | {i: grad for i, grad in second.items() if i in owners}, finite(loss, request)


def _toggle(request: Request, i: int) -> Tensor | None:
    """Whether any partition of a leaf is on. They share its one gradient, so they must share their `sam`."""
    layout = request.packed.layout
    names = [name for name in layout.partitions_of[i] if name in request.toggles]
    if len({id(request.settings[name].partition.sam) for name in names}) > 1:
        raise ValueError(
            f"{layout.paths[i]!r} is in the partitions {names}, which step on one gradient, but are not under one "
            "sam. Wrap the whole partition in sam, or give each its own loss."
        )
    flags = [flag for name in names if (flag := request.toggles[name]) is not None]
    return torch.stack(flags).any() if len(flags) == len(names) else None


def finite(loss: Tensor | None, request: Request) -> list[Tensor]:
    return [] if loss is None else [to_device_async(loss.isfinite(), request.packed.scalar_device)]
