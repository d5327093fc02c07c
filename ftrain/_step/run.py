"""One loss's share of a step, in order: gradients, verdict, plan, scale and buffers."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._base.generators import fold_in, fork_rng
from .._base.tensors import to_device_async
from .._grad.objective import LossOutput
from .._grad.per_member_rng import per_member_rng
from .._optim_core.controls import HyperValues
from .._optim_core.leaf_factors import LeafFactors
from .._optim_core.leafwise import Leaves
from .._state.layout import LossKey
from .._state.packed import WEIGHTS, PackedState
from .._update.backend import Backend
from .._update.buffers import choose_buffers, stayed_finite
from .._update.closure import Evaluate, LateSkip, closure_for, finite, sam_gradients
from .._update.plan import Plan
from .._update.verdict import GradCheck, Pool, Request
from .config import LossSpec, StepConfig
from .info import Info
from .sources import LossGrads, Source

Write: TypeAlias = Callable[[Callable[[], PackedState]], PackedState]


class Controls(NamedTuple):
    """What steers the partitions in one call."""

    toggles: Mapping[str, Tensor | None]
    overrides: Mapping[str | None, Mapping[str, Any]]
    leaf_factors: LeafFactors
    pool: Pool | None = None


def play_losses(
    config: StepConfig,
    packed: PackedState,
    source: Source,
    controls: Controls,
    engine: Backend,
    write: Write,
) -> tuple[PackedState, dict[LossKey, Info]]:
    """Each loss in turn finds its gradients and plans its update, which `write` carries out."""
    infos = {}
    for loss in config.losses:
        infos[loss.key], update = Round(config, loss, packed, controls).play(source, engine)
        packed = write(update) if update else packed
        del update  # and with it the gradients, before the next loss runs
    return packed, infos


class Round:
    def __init__(self, config: StepConfig, loss: LossSpec, packed: PackedState, controls: Controls) -> None:
        self.config, self.loss, self.packed = config, loss, packed
        self.toggles, overrides, self.leaf_factors, self.pool = controls
        self.settings = {
            name: HyperValues.at(config.resolved, name, overrides, packed.counts[name], self.leaf_factors)
            for name, partition in config.resolved.kept.items()
            if (partition.polyak_source or name) in loss.partitions
        }

    def play(self, source: Source, engine: Backend) -> tuple[Info, Callable[[], PackedState] | None]:
        """What happened, and unless the loss sits out, the function that writes the next contents."""
        config, loss, packed, toggles = self.config, self.loss, self.packed, self.toggles
        scale, names = source.scale(packed, loss), [name for name in loss.partitions if name in toggles]
        wrt = packed.layout.union(names)
        first = source.evaluate(packed, loss, wrt, {}) if names else LossOutput(None, None, {}, {})
        if not first.grads:
            return self._sat_out(first, scale), None

        def again(moved: Leaves) -> tuple[Tensor | None, Leaves]:
            evaluation = source.evaluate(packed, loss, wrt, moved)
            return evaluation.loss, evaluation.grads

        on = {name: _both(toggles[name], first.happened, packed.scalar_device) for name in names}
        settings = {name: own for name, own in self.settings.items() if (own.partition.polyak_source or name) in on}
        request = Request(packed, settings, on, scale, config.unused == "zero", engine, self.pool)
        grads, sound = first.grads, finite(first.loss, request)
        if has_buffers := first.buffers is not packed.buffers:
            sound += stayed_finite(packed.buffers, first.buffers, packed.scalar_device)
        if any(setting.partition.sam for setting in settings.values()):
            grads, second_is_finite = sam_gradients(request, grads, again)
            sound += second_is_finite

        verdict = GradCheck(request, grads, sound)
        applied, found_inf, overflow = verdict.applied, verdict.found_inf, verdict.overflow
        try:
            plan = self._plan(verdict, first.loss, again if isinstance(source, LossGrads) else None)
        except LateSkip as skip:
            plan, applied, found_inf, overflow = None, applied & False, applied | True, skip.overflow

        before = packed.scales[loss.key]
        skips = torch.where(applied, 0, before.skipped_in_a_row + found_inf)
        after = config.loss_scale.adjust(before, applied, overflow)._replace(skipped_in_a_row=skips)
        buffers = choose_buffers(applied, packed.buffers, first.buffers) if has_buffers else packed.buffers
        info = Info(
            first.loss, applied, found_inf, scale.clone(), verdict.grad_norm, skips.clone(), self._lr(), first.aux
        )
        scales = packed.scales | {loss.key: after}
        return info, lambda: (plan.write() if plan else packed).replace(buffers=buffers, scales=scales)

    def _plan(self, verdict: GradCheck, loss: Tensor | None, again: Evaluate | None) -> Plan:
        packed, parts = self.packed, [setting.partition for setting in verdict.request.settings.values()]
        with ExitStack() as stack:
            if any(partition.storage.unfused_rules for partition in parts):  # its rules may draw
                occasion = packed.seed, packed.calls, self.loss.key, "update"
                stack.enter_context(fork_rng(fold_in(*occasion), set(packed.devices)))
                stack.enter_context(per_member_rng(*occasion))
            plan = Plan(verdict, self.leaf_factors.sources, again and partial(closure_for, verdict, loss, again))
        is_external = any(partition.optimizer and partition.optimizer.scope == "external" for partition in parts)
        weights = (leaf for flat_buffers in plan.done.values() for leaf in flat_buffers[WEIGHTS].leaves)
        if is_external and not all(weight.isfinite().all() for weight in weights):  # a line search may overshoot
            raise LateSkip(verdict.overflow)
        return plan

    def _lr(self) -> Any:
        values = {name: self.settings[name].lr for name in self.loss.partitions}
        rates = {name: None if lr is None else lr.to(torch.float32, copy=True) for name, lr in values.items()}
        return rates if self.config.resolved.partitioned else next(iter(rates.values()))

    def _sat_out(self, evaluation: LossOutput, scale: Tensor) -> Info:
        applied = scale.new_zeros((), dtype=torch.bool)
        found_inf = applied.clone() if evaluation.loss is None else ~evaluation.loss.isfinite()
        skips = self.packed.scales[self.loss.key].skipped_in_a_row.clone()
        return Info(
            evaluation.loss, applied, found_inf, scale.clone(), scale.new_zeros(()), skips, self._lr(), evaluation.aux
        )


def _both(toggle: Tensor | None, happened: Tensor | None, scalar_device: torch.device) -> Tensor | None:
    toggle = None if toggle is None else to_device_async(toggle, scalar_device)
    return happened if toggle is None else toggle if happened is None else toggle & happened
