"""One loss's share of a step, in order: gradients, verdict, plan, scale and buffers."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._autodiff.members import own_draws
from .._autodiff.objective import Evaluation
from .._autodiff.rng import derive_seed, seeded
from .._state.contents import WEIGHTS, Contents
from .._state.layout import LossKey
from .._tensors import send
from .._update.again import Evaluate, LateSkip, closure_for, finite, sharpened
from .._update.buffers import choose_buffers, stayed_finite
from .._update.job import Engine
from .._update.plan import Plan
from .._update.verdict import Pool, Request, Verdict
from ..optim._controls import Setting
from ..optim._leafwise import Leaves
from ..optim._traits import Traits
from .info import Info
from .options import Loss, Options
from .sources import Computed, Source

Write: TypeAlias = Callable[[Callable[[], Contents]], Contents]


class Controls(NamedTuple):
    """What steers the partitions in one call."""

    toggles: Mapping[str, Tensor | None]
    overrides: Mapping[str | None, Mapping[str, Any]]
    traits: Traits
    pool: Pool | None = None


def play_losses(
    options: Options,
    contents: Contents,
    source: Source,
    controls: Controls,
    engine: Engine,
    write: Write,
) -> tuple[Contents, dict[LossKey, Info]]:
    """Each loss in turn finds its gradients and plans its update, which `write` carries out."""
    infos = {}
    for loss in options.losses:
        infos[loss.key], update = Round(options, loss, contents, controls).play(source, engine)
        contents = write(update) if update else contents
        del update  # and with it the gradients, before the next loss runs
    return contents, infos


class Round:
    def __init__(self, options: Options, loss: Loss, contents: Contents, controls: Controls) -> None:
        self.options, self.loss, self.contents = options, loss, contents
        self.toggles, overrides, self.traits, self.pool = controls
        self.settings = {
            name: Setting.at(options.program, name, overrides, contents.counts[name], self.traits)
            for name, part in options.program.kept.items()
            if (part.follows or name) in loss.parts
        }

    def play(self, source: Source, engine: Engine) -> tuple[Info, Callable[[], Contents] | None]:
        """What happened, and unless the loss sits out, the function that writes the next contents."""
        options, loss, contents, toggles = self.options, self.loss, self.contents, self.toggles
        scale, names = source.scale(contents, loss), [name for name in loss.parts if name in toggles]
        wanted = contents.layout.union(names)
        first = source.evaluate(contents, loss, wanted, {}) if names else Evaluation(None, None, {}, {})
        if not first.grads:
            return self._sat_out(first, scale), None

        def again(moved: Leaves) -> tuple[Tensor | None, Leaves]:
            evaluation = source.evaluate(contents, loss, wanted, moved)
            return evaluation.loss, evaluation.grads

        on = {name: _both(toggles[name], first.happened, contents.home) for name in names}
        settings = {name: own for name, own in self.settings.items() if (own.part.follows or name) in on}
        request = Request(contents, settings, on, scale, options.unused == "zero", engine, self.pool)
        grads, sound = first.grads, finite(first.loss, request)
        if has_buffers := first.buffers is not contents.buffers:
            sound += stayed_finite(contents.buffers, first.buffers, contents.home)
        if any(setting.part.ascent for setting in settings.values()):
            grads, second_is_finite = sharpened(request, grads, again)
            sound += second_is_finite

        verdict = Verdict(request, grads, sound)
        applied, found_inf, overflow = verdict.applied, verdict.found_inf, verdict.overflow
        try:
            plan = self._plan(verdict, first.loss, again if isinstance(source, Computed) else None)
        except LateSkip as skip:
            plan, applied, found_inf, overflow = None, applied & False, applied | True, skip.overflow

        before = contents.scales[loss.key]
        skips = torch.where(applied, 0, before.skipped_in_a_row + found_inf)
        after = options.loss_scale.adjust(before, applied, overflow)._replace(skipped_in_a_row=skips)
        buffers = choose_buffers(applied, contents.buffers, first.buffers) if has_buffers else contents.buffers
        info = Info(
            first.loss, applied, found_inf, scale.clone(), verdict.grad_norm, skips.clone(), self._lr(), first.aux
        )
        scales = contents.scales | {loss.key: after}
        return info, lambda: (plan.write() if plan else contents).but(buffers=buffers, scales=scales)

    def _plan(self, verdict: Verdict, loss: Tensor | None, again: Evaluate | None) -> Plan:
        contents, parts = self.contents, [setting.part for setting in verdict.request.settings.values()]
        with ExitStack() as stack:
            if any(part.storage.loose for part in parts):  # its rules may draw
                occasion = contents.seed, contents.calls, self.loss.key, "update"
                stack.enter_context(seeded(derive_seed(*occasion), set(contents.devices)))
                stack.enter_context(own_draws(*occasion))
            plan = Plan(verdict, self.traits.sources, again and partial(closure_for, verdict, loss, again))
        is_external = any(part.optimizer and part.optimizer.scope == "external" for part in parts)
        weights = (leaf for columns in plan.done.values() for leaf in columns[WEIGHTS].leaves)
        if is_external and not all(weight.isfinite().all() for weight in weights):  # a line search may overshoot
            raise LateSkip(verdict.overflow)
        return plan

    def _lr(self) -> Any:
        values = {name: self.settings[name].lr for name in self.loss.parts}
        rates = {name: None if lr is None else lr.to(torch.float32, copy=True) for name, lr in values.items()}
        return rates if self.options.program.partitioned else next(iter(rates.values()))

    def _sat_out(self, evaluation: Evaluation, scale: Tensor) -> Info:
        applied = scale.new_zeros((), dtype=torch.bool)
        found_inf = applied.clone() if evaluation.loss is None else ~evaluation.loss.isfinite()
        skips = self.contents.scales[self.loss.key].skipped_in_a_row.clone()
        return Info(
            evaluation.loss, applied, found_inf, scale.clone(), scale.new_zeros(()), skips, self._lr(), evaluation.aux
        )


def _both(toggle: Tensor | None, happened: Tensor | None, home: torch.device) -> Tensor | None:
    toggle = None if toggle is None else send(toggle, home)
    return happened if toggle is None else toggle if happened is None else toggle & happened
