"""The first pass of an update, and what follows from it: the norm, and whether to skip. It waits for no value."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._base.tensors import constant, safe_sqrt, to_device_async, widest
from .._optim_core.controls import HyperValues
from .._state.flat_group import FlatGroup
from .._state.packed import PackedState
from .backend import Backend, GroupUpdate


@dataclass(frozen=True)
class Request:
    """One loss's update, as the step asks for it."""

    packed: PackedState
    settings: Mapping[str, HyperValues]
    """Of the partitions in `toggles`, and of the Polyak targets that follow them."""
    toggles: Mapping[str, Tensor | None]
    """The partitions that may step, each with its tensor toggle, on the state's home device, if it has one."""
    scale: Tensor
    """What the gradients were multiplied by."""
    step_unreached: bool
    engine: Backend
    pool: "Pool | None" = None


Pool: TypeAlias = Callable[[Request, Mapping[FlatGroup, Tensor], Tensor], tuple[dict[FlatGroup, Tensor], Tensor]]
"""On several ranks: from this one's sums of squares, and whether all else is sound here, to those of them all."""


class GradCheck:
    """The decision on one set of gradients.

    Args:
        request: The update.
        grads: The dense gradients of the reached leaves.
        sound: Flags that must all be true for the update to apply, beside the finiteness of the gradients.
    """

    def __init__(self, request: Request, grads: Mapping[int, Tensor], sound: Iterable[Tensor]) -> None:
        self.request, self.grads = request, grads
        packed, on = request.packed, request.toggles
        scalar_device = packed.scalar_device
        self.zero, true = constant(0.0, widest(scalar_device), scalar_device), constant(True, torch.bool, scalar_device)
        self.unscale = request.scale.to(widest(scalar_device)).reciprocal()

        self.jobs: dict[FlatGroup, GroupUpdate] = {}
        self.squares: dict[FlatGroup, Tensor] = {}
        for group in packed.flat_buffers:
            if any(name in on for name in group.partitions):
                job = self.jobs[group] = request.engine(group, list(map(grads.get, group.leaf_ids)))
                self.squares[group] = to_device_async(
                    job.squares(to_device_async(self.unscale, group.device)), scalar_device
                )
        doubts = [
            _where(on[setting.partition.polyak_source or name], doubt, true)
            for name, setting in request.settings.items()
            for doubt in setting.doubts
        ]
        is_sound = functools.reduce(operator.and_, [*sound, *doubts], true)
        if request.pool:
            self.squares, is_sound = request.pool(request, self.squares, is_sound)
        self.total = _sum(
            _where(_any([on[name] for name in group.partitions if name in on]), squares, self.zero)
            for group, squares in self.squares.items()
        )
        is_double = any(group.dtype == torch.float64 for group in self.jobs)
        self.grad_norm = safe_sqrt(self.total).to(self.zero.dtype if is_double else torch.float32)

        finite = self.grad_norm.isfinite()
        # As with Python toggles, a loss sits out if it reaches none of the partitions that are on.
        reached = [on[name] for name in on if any(i in grads for i in packed.layout.members[name])]
        attempted, ok = _any(reached) if reached else None, finite & is_sound
        self.applied, self.found_inf, self.overflow = (
            flag if attempted is None else flag & attempted for flag in (ok, ~ok, is_sound & ~finite)
        )
        """`overflow` is whether the gradients were to blame for the skip, and so a smaller scale may help."""

    def go(self, name: str) -> Tensor:
        """Whether a partition steps."""
        toggle = self.request.toggles[name]
        return self.applied if toggle is None else self.applied & toggle

    def gain(self, name: str) -> Tensor:
        """What a partition's gradients are multiplied by: the unscaling, and its clips."""
        setting = self.request.settings[name]
        if not setting.shared_clips and not setting.partition.clips:
            return self.unscale
        norms = [self.total, _sum(squares for group, squares in self.squares.items() if name in group.partitions)]
        if torch.is_grad_enabled():  # keep the NaN of a skip out of the derivative
            norms = [torch.where(self.go(name), norm, self.zero) for norm in norms]
        return setting.gain(self.unscale, *norms)


def _sum(values: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, values)


def _any(toggles: list[Any]) -> Tensor | None:
    """None stands for a partition that is active for certain."""
    return None if any(toggle is None for toggle in toggles) else functools.reduce(operator.or_, toggles)


def _where(toggle: Tensor | None, value: Tensor, otherwise: Tensor) -> Tensor:
    return value if toggle is None else torch.where(toggle, value, otherwise)
