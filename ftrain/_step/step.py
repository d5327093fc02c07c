"""`make_train_step`, and the order of things in a step."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from .. import _torch
from .._autodiff.objective import Autodiff, Evaluation, Objective
from .._autodiff.rng import derive_seed
from .._interrupts import shielded
from .._loss_scale import DynamicScale, ScaleState, as_loss_scale, check_scale
from .._messages import describe, listing, warn
from .._paths import mismatch
from .._precision import Policy, as_policy
from .._state.contents import Contents
from .._state.group import BLOCK
from .._state.layout import Layout
from .._state.train_state import TrainState, check_state
from .._tensors import HALF_DTYPES, alias, constant, is_readable, own_modes, send
from .._update.buffers import choose_buffers, stayed_finite
from .._update.job import Engine
from .._update.packed import PackedEngine
from .._update.plan import Plan, plan_update
from .._update.reference import ReferenceJob
from .._zero import Zero, read_gradients
from ..optim import Spec
from ..optim._compose import program_of
from ..optim._controls import Active, Overrides, Setting, read_active, read_hyper
from .fit import converted, refit
from .handover import Handover
from .info import Info
from .init import first_state
from .options import Loss, Options, read_losses
from .skips import SkipWatch

Source: TypeAlias = Callable[[Contents, Loss, Sequence[int]], tuple[Evaluation, Tensor]]
"""Gives a loss's gradients for some leaves, and the scale that they carry."""


def make_train_step(
    loss_fn: Callable[..., Any] | Mapping[Any, Callable[..., Any]],
    opt_spec: Spec,
    precision: str | Policy = "fp32",
    *,
    loss_scale: Literal["auto"] | float | DynamicScale | None = "auto",
    unused: Literal["skip", "zero"] = "skip",
    jit: Literal[False, "update", "auto"] = "auto",
    donate: bool = False,
    autodiff: Autodiff = "auto",
) -> "TrainStep":
    """Build a pure training step: `state, info = step(state, batch)`.

    Args:
        loss_fn: `(params, *args)` to a scalar, `(scalar, aux)`, or None to sit out. Or a dict of such functions, by the
            name of a partition or a tuple of names. They run in order, each with its own scale and its own skip.
        opt_spec: A spec from `ftrain.optim`.
        precision: `"fp32"`, `"bf16"`, `"fp16"` or a `Policy`.
        loss_scale: `"auto"` (dynamic for fp16, else none), a number, None or a `DynamicScale`.
        unused: What happens to a leaf that the loss doesn't reach. `"skip"` leaves it and its slots alone, as
            torch.optim does. `"zero"` steps it on zeros, as optax does.
        jit: `"update"` compiles the update, False doesn't, and `"auto"` does for a model that is large enough.
        donate: Whether the step may overwrite the state that it is given, which is faster and takes less memory.
        autodiff: `"func"` for torch.func, `"autograd"`, or `"auto"`: torch.func, and autograd for what it can't do.

    >>> step = make_train_step(lambda p, x: (p["w"] * x).sum(), optim.sgd(0.5))
    >>> state, info = step(step.init({"w": torch.ones(2)}), torch.tensor([1.0, 2.0]))
    >>> state.params, info.loss
    ({'w': tensor([0.5000, 0.0000])}, tensor(3.))
    """
    program, policy = program_of(opt_spec, "opt_spec"), as_policy(precision)
    losses, scale = read_losses(loss_fn, program), as_loss_scale(loss_scale, policy)
    return TrainStep(Options(losses, program, policy, scale, unused, jit, donate, autodiff))


class TrainStep:
    """What `make_train_step` returns. It holds caches, and nothing that a result depends on."""

    def __init__(self, options: Options) -> None:
        self._options = options
        compute = options.policy.compute
        self._objectives = {loss.key: Objective(loss.function, options.autodiff, compute) for loss in options.losses}
        self._watches = {loss.key: SkipWatch(str(loss)) for loss in options.losses}
        self._packed = PackedEngine(options.jit, options.donate)
        self._layouts: weakref.WeakKeyDictionary[Layout, Layout | None] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainStep, (self._options,)

    def __repr__(self) -> str:
        lines = [f"autodiff{'' if key is None else f' for {key!r}'}: {own}" for key, own in self._objectives.items()]
        return "\n  ".join([f"TrainStep in {self._options.policy.compute}", *lines, f"update: {self._packed}"])

    @own_modes()
    def init(self, params: Any, *, seed: int | None = None) -> TrainState:
        """The first state, with its own copy of the trainable weights.

        Args:
            params: A pytree of tensors, an `nn.Module`, or a pytree holding modules. Or a `TrainState`, from which all
                that still fits carries over: for changing optimizers, or unfreezing, in the middle of a run.
            seed: Decides the random numbers of every step. The default is `torch.initial_seed()`.
        """
        state = first_state(self._options, params, seed)
        self._layouts[state._layout] = None
        return state

    def __call__(
        self, state: TrainState, *args: Any, active: Active = None, hyper: Overrides = None
    ) -> tuple[TrainState, Any]:
        """Call `loss_fn(params, *args)` and update. Gives the next state and an `Info`, or a dict of them by loss.

        Args:
            state: From `init` or from a step.
            *args: For `loss_fn`.
            active: The partitions that step: a name, a collection of names, or a dict that gives every partition a
                bool or a 0-d bool tensor. The default is all.
            hyper: Overrides for this call, such as `{"lr": x}` or `{"gen": {"lr": x}}`.
        """
        return self._advance(state, partial(self._evaluate, args), active, hyper)

    def update(
        self, state: TrainState, grads: Any, *, scale: Any = 1.0, active: Active = None, hyper: Overrides = None
    ) -> tuple[TrainState, Any]:
        """The second half of a step alone: divide `grads` by `scale`, check, clip and update.

        `grads` is shaped like `state.params`, and a leaf of it may be None or a `Zero`. With a dict of losses, `scale`
        may be a dict too. A dynamic loss scale moves as in a whole step.
        """
        given: dict[int, Tensor] = {}
        scales: dict[Any, Tensor] = {}

        def read(contents: Contents) -> None:
            given.update(read_gradients(contents.layout.model.index, grads, contents.layout.expected(contents.devices)))
            scales.update(_read_scales(scale, contents))

        def source(contents: Contents, loss: Loss, wanted: Sequence[int]) -> tuple[Evaluation, Tensor]:
            own = given if len(wanted) == len(contents.devices) else {i: given[i] for i in wanted if i in given}
            return Evaluation(None, None, own, contents.buffers), scales[loss.key]

        return self._advance(state, source, active, hyper, read)

    def grad(self, state: TrainState, *args: Any) -> Any:
        """The unscaled gradients that a step would compute, shaped like `state.params`.

        A leaf that is frozen or not reached has a `Zero`. With a dict of losses each leaf has the gradient of its own
        loss, and every loss is taken at the state's weights.
        """
        with shielded(), own_modes():
            contents = self._open(state)
            layout, losses = contents.layout, self._options.losses
            for i, parts in layout.parts_of.items():
                if len(keys := [loss.key for loss in losses if set(parts) & set(loss.parts)]) > 1:
                    raise ValueError(
                        f"{layout.paths[i]!r} is trained by the losses {listing(keys)}, so it has no single gradient. "
                        "Make a step of each loss, and call its grad."
                    )
            grads: list[Any] = [Zero()] * len(layout.leaves)
            for loss in losses:
                evaluation, scale = self._evaluate(args, contents, loss, _members(layout, loss.parts))
                for i, grad in evaluation.grads.items():
                    grads[i] = grad.to(layout.leaves[i].dtype) / send(scale, grad.device)
            return layout.model.index.unflatten(grads)

    def _open(self, state: TrainState) -> Contents:
        """A state's contents, laid out for this step."""
        check_state(state, "A step")
        contents = state._current()
        layout = contents.layout
        if layout not in self._layouts:
            fitted = refit(self._options, contents)
            self._layouts[fitted] = None
            self._layouts[layout] = None if fitted is layout else fitted
        if other := self._layouts[layout]:
            contents = converted(self._options, state, other)
        layout.model.check_unchanged(contents.devices)
        if not contents.layout.dynamic:
            scale = constant(self._options.loss_scale.init_scale, torch.float32, contents.home)
            contents = replace(
                contents, scales={key: own._replace(scale=scale) for key, own in contents.scales.items()}
            )
        return contents

    def _evaluate(
        self, args: Sequence[Any], contents: Contents, loss: Loss, wanted: Sequence[int]
    ) -> tuple[Evaluation, Tensor]:
        if self._options.policy.compute == torch.float16 and _torch.is_differentiating():
            raise RuntimeError(
                "An fp16 step can't be differentiated: small meta-gradients vanish in fp16, and no loss scale protects "
                'them. Use precision="fp32" for the inner step.'
            )
        scale = contents.scales[loss.key].scale
        seed = derive_seed(contents.seed, contents.calls, loss.key)
        weights = contents.weights(low_precision=self._options.policy.compute in HALF_DTYPES)
        evaluation = self._objectives[loss.key].evaluate(contents, weights, contents.buffers, args, wanted, scale, seed)
        if evaluation.loss is not None and not evaluation.grads:
            warn(
                f"{loss} reaches none of the leaves that it trains, so nothing changes. Likely causes: it runs under "
                "torch.no_grad() or inference_mode, it passes through .detach(), .item() or torch.tensor(...), or it "
                "uses another model or tensors than the params that it is given."
            )
        return evaluation, scale

    def _advance(
        self,
        state: TrainState,
        source: Source,
        active: Active,
        hyper: Overrides,
        check: Callable[[Contents], None] | None = None,
    ) -> tuple[TrainState, Any]:
        options, donate = self._options, self._options.donate and not _torch.transform_level()
        with Handover(state, donate) as handover, shielded(), own_modes():
            handover.begin(self._open(state))
            toggles, overrides = read_active(options.program, active), read_hyper(options.program, hyper)
            if check:
                check(handover.contents)
            infos = {loss.key: self._train(handover, loss, source, toggles, overrides) for loss in options.losses}
            for key, info in infos.items():
                self._watches[key].observe(info)
            return handover.finish(), infos.get(None, infos)

    def _train(
        self,
        handover: Handover,
        loss: Loss,
        source: Source,
        toggles: Mapping[str, Tensor | None],
        overrides: Mapping[Any, Any],
    ) -> Info:
        """One loss's share of a step."""
        options, contents = self._options, handover.contents
        toggles = {name: toggles[name] for name in loss.parts if name in toggles}
        settings = {name: Setting.at(options.program, name, overrides, contents.counts[name]) for name in loss.parts}
        rates = {
            name: None if own.lr is None else own.lr.to(torch.float32, copy=True) for name, own in settings.items()
        }
        lr = rates if options.program.partitioned else next(iter(rates.values()))
        before = contents.scales[loss.key]
        evaluation, scale = Evaluation(None, None, {}, {}), before.scale
        if toggles:
            evaluation, scale = source(contents, loss, _members(contents.layout, list(toggles)))
        if not evaluation.grads:
            return _sat_out(evaluation, scale, before, lr)

        sound = [] if evaluation.loss is None else [send(evaluation.loss.isfinite(), contents.home)]
        has_buffers = evaluation.buffers is not contents.buffers
        if has_buffers:
            sound += stayed_finite(contents.buffers, evaluation.buffers, contents.home)
        plan = plan_update(
            contents,
            evaluation.grads,
            scale=scale,
            settings={name: settings[name] for name in toggles},
            toggles=toggles,
            sound=sound,
            step_unreached=options.unused == "zero",
            engine=self._engine(contents),
        )
        after = self._next_scale(before, plan)
        buffers = (
            choose_buffers(plan.applied, contents.buffers, evaluation.buffers) if has_buffers else contents.buffers
        )
        handover.write(lambda: replace(plan.write(), buffers=buffers, scales=contents.scales | {loss.key: after}))
        skips = after.skipped_in_a_row.clone()
        return Info(
            evaluation.loss, plan.applied, plan.found_inf, scale.clone(), plan.grad_norm, skips, lr, evaluation.aux
        )

    def _engine(self, contents: Contents) -> Engine:
        if _torch.transform_level():
            return ReferenceJob
        return partial(self._packed.job, values=BLOCK * sum(group.shape[0] for group in contents.columns))

    def _next_scale(self, before: ScaleState, plan: Plan) -> ScaleState:
        after = self._options.loss_scale.adjust(before, plan.applied, plan.overflow)
        return after._replace(skipped_in_a_row=torch.where(plan.applied, 0, before.skipped_in_a_row + plan.found_inf))


def _members(layout: Layout, parts: Sequence[str]) -> Sequence[int]:
    if len(parts) == 1:
        return layout.members[parts[0]]
    return sorted({i for name in parts for i in layout.members[name]})


def _sat_out(evaluation: Evaluation, scale: Tensor, state: ScaleState, lr: Any) -> Info:
    applied, found_inf = (scale.new_zeros((), dtype=torch.bool) for _ in range(2))
    if evaluation.loss is not None:
        found_inf = ~evaluation.loss.isfinite()
    norm, skips = scale.new_zeros(()), state.skipped_in_a_row.clone()
    return Info(evaluation.loss, applied, found_inf, scale.clone(), norm, skips, lr, evaluation.aux)


def _read_scales(scale: Any, contents: Contents) -> dict[Any, Tensor]:
    """The `scale` of `step.update`, for each loss."""
    losses = contents.layout.losses
    given = scale if isinstance(scale, Mapping) else dict.fromkeys(losses, scale)
    if set(given) != set(losses):
        raise mismatch("scale", losses, list(given))  # type: ignore[arg-type]
    scales = {}
    for key, value in given.items():
        if not isinstance(value, Tensor):
            scales[key] = constant(check_scale(value, "scale"), torch.float32, contents.home)
            continue
        if value.numel() != 1:
            raise ValueError(f"scale must be a number or a 0-d tensor, not {describe(value)}.")
        if is_readable(value):
            check_scale(value.item(), "scale")
        scales[key] = send(alias(value).reshape(()).float(), contents.home)
    return scales
