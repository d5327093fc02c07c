"""`make_train_step`, and the order of things in a step."""

import weakref
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal, TypeAlias

import torch
from torch.distributed.device_mesh import DeviceMesh

from .._base.interrupts import defer_sigint
from .._base.modes import check_not_capturing, is_transformed, step_modes
from .._base.precision import Policy, as_policy
from .._base.tensors import constant
from .._distributed.placing import Shard
from .._grad.objective import Autodiff, Objective
from .._grad.per_example import ClipPerExample
from .._optim_core.controls import Active, Overrides, read_active, read_hyper
from .._optim_core.leaf_factors import LeafFactors, resolve_leaf_factors
from .._state.flat_group import BLOCK
from .._state.layout import Layout
from .._state.loss_scale import DynamicScale, as_loss_scale
from .._state.packed import PackedState
from .._state.train_state import TrainState, check_state
from .._update.backend import Backend
from .._update.packed import PackedBackend
from .._update.reference import ReferenceUpdate
from ..optim import Spec
from ..optim._spec import resolve_spec
from .company import DistributedStep, together
from .config import StepConfig, read_losses
from .donation import Donation
from .grad import of_batch, of_examples
from .init import first_state
from .layout import as_given, converted, refit
from .run import Controls, play_losses
from .skips import SkipWatch
from .sources import ExternalGrads, LossGrads, Source
from .summary import Summary
from .whole import CompiledStep

MakeSource: TypeAlias = Callable[[PackedState], Source]


def make_train_step(
    loss_fn: Callable[..., Any] | Mapping[Any, Callable[..., Any]],
    opt_spec: Spec,
    precision: str | Policy = "fp32",
    *,
    loss_scale: Literal["auto"] | float | DynamicScale | None = "auto",
    unused: Literal["skip", "zero"] = "skip",
    batch_weight: Callable[..., Any] | None = None,
    per_example: ClipPerExample | None = None,
    jit: bool | Literal["update", "auto"] = "auto",
    donate: bool = False,
    autodiff: Autodiff = "auto",
    mesh: DeviceMesh | None = None,
    shard: Shard = None,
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
        batch_weight: Gives a microbatch's weight in the mean, such as its number of target tokens.
        per_example: A `ClipPerExample`, to clip each example's gradient and add noise, as in DP-SGD.
        jit: True compiles the whole step, `"update"` the update alone, and False nothing. `"auto"` compiles the update
            for a model that is large enough.
        donate: Whether the step may overwrite the state that it is given, which is faster and takes less memory.
        autodiff: `"func"` for torch.func, `"autograd"`, or `"auto"`: torch.func, and autograd for what it can't do.
        mesh: The ranks that train together, each on a batch of its own.
        shard: What they share out among them: None, `"optimizer"` for the master weights and slots, or `"params"` for
            the weights that the loss sees too.

    >>> step = make_train_step(lambda p, x: (p["w"] * x).sum(), optim.sgd(0.5))
    >>> state, info = step(step.init({"w": torch.ones(2)}), torch.tensor([1.0, 2.0]))
    >>> state.params, info.loss
    ({'w': tensor([0.5000, 0.0000])}, tensor(3.))
    """
    resolved, policy = resolve_spec(opt_spec, "opt_spec"), as_policy(precision)
    losses, scale = read_losses(loss_fn, resolved), as_loss_scale(loss_scale, policy)
    return TrainStep(
        StepConfig(
            losses,
            resolved,
            policy,
            scale,
            batch_weight,
            per_example,
            unused,
            jit,
            donate,
            autodiff,
            mesh,
            shard,
            (loss_fn, opt_spec),
        )
    )


class TrainStep:
    """What `make_train_step` returns. It holds caches, and nothing that a result depends on."""

    def __init__(self, config: StepConfig) -> None:
        self._config = config
        self._objectives = {
            loss.key: Objective(loss.function, config.autodiff, config.policy) for loss in config.losses
        }
        self._watches = {loss.key: SkipWatch(str(loss)) for loss in config.losses}
        self._packed = PackedBackend("update" if config.jit is True else config.jit, config.donate)
        self._whole = CompiledStep(config, self._objectives) if config.jit is True else None
        self._fits: weakref.WeakKeyDictionary[Layout, tuple[Layout | None, LeafFactors]] = weakref.WeakKeyDictionary()
        """For each layout seen: the one to convert it to, if any, and what the spec says of its leaves."""
        self._companies: weakref.WeakKeyDictionary[Layout, DistributedStep] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the call of `make_train_step`, which names nothing private."""
        config, scale = self._config, self._config.loss_scale
        if config.arguments is None:
            return TrainStep, (config,)
        names = ("unused", "batch_weight", "per_example", "jit", "donate", "autodiff", "mesh", "shard")
        options = {name: getattr(config, name) for name in names}
        options["loss_scale"] = scale if isinstance(scale, DynamicScale) else scale.init_scale
        return partial(make_train_step, **options), (*config.arguments, config.policy)

    def __repr__(self) -> str:
        return str(Summary(self._config, self._objectives, self._packed, self._whole))

    def _repr_html_(self) -> str:
        return Summary(self._config, self._objectives, self._packed, self._whole).html()

    @step_modes()
    def init(self, params: Any, *, seed: int | None = None) -> TrainState:
        """The first state, with its own copy of the trainable weights.

        Args:
            params: A pytree of tensors, an `nn.Module`, or a pytree holding modules. Or a `TrainState`, from which all
                that still fits carries over: for changing optimizers, or unfreezing, in the middle of a run.
            seed: Decides the random numbers of every step. The default is `torch.initial_seed()`.
        """
        state = first_state(self._config, params, seed)
        self._remember(state._unspent(), state._layout)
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
        source = partial(LossGrads, self._config, self._objectives, args, active=active)
        return self._advance("step", state, source, active, hyper)

    def update(
        self, state: TrainState, grads: Any, *, scale: Any = 1.0, active: Active = None, hyper: Overrides = None
    ) -> tuple[TrainState, Any]:
        """The second half of a step alone: divide `grads` by `scale`, check, clip and update.

        `grads` is shaped like `state.params`, and a leaf of it may be None or a `Zero`. With a dict of losses, `scale`
        may be a dict too. A dynamic loss scale moves as in a whole step.
        """
        return self._advance("step.update", state, partial(ExternalGrads, self._config, grads, scale), active, hyper)

    def grad(self, state: TrainState, *args: Any) -> Any:
        """The unscaled gradients that a step would compute, shaped like `state.params`.

        A leaf that is frozen or not reached has a `Zero`. With a dict of losses each leaf has the gradient of its own
        loss, and every loss is taken at the state's weights.
        """
        with defer_sigint(), step_modes():
            make_source = partial(LossGrads, self._config, self._objectives, args)
            packed, source, _ = self._begin("step.grad", state, make_source, None, None)
            assert isinstance(source, LossGrads)
            return of_batch(self._config, packed, source)

    def per_example_grad(self, state: TrainState, batch: Any, *args: Any, chunk_size: int | None = None) -> Any:
        """Like `grad`, for each row of `batch` by itself: every gradient has a leading batch axis.

        `loss_fn` gets batches of one row, and `args` whole. `chunk_size` rows are in memory at a time.
        """
        with defer_sigint(), step_modes():
            packed = self._open(state)
            if packed.layout.shard_specs:
                raise ValueError("per_example_grad needs whole weights, and this state's are spread over the ranks.")
            return of_examples(self._config, self._objectives, packed, (batch, *args), chunk_size)

    def _advance(
        self, call: str, state: TrainState, make_source: MakeSource, active: Active, hyper: Overrides
    ) -> tuple[TrainState, Any]:
        handover = Donation(state, self._config.donate and not is_transformed())
        try:
            with defer_sigint(), step_modes():
                return self._run(handover, *self._begin(call, state, make_source, active, hyper))
        except BaseException as error:
            handover.rescue(error)
            raise

    def _begin(
        self, call: str, state: TrainState, make_source: MakeSource, active: Active, hyper: Overrides
    ) -> tuple[PackedState, Source, Controls]:
        """Everything is checked, here and on the other ranks, before anything is written."""
        check_state(state, "A step")
        config, is_alone = self._config, self._config.mesh is None and not state._layout.shard_specs
        with nullcontext() if is_alone else together(config, state._layout):
            packed = self._open(state)
            toggles, overrides = read_active(config.resolved, active), read_hyper(config.resolved, hyper)
            source, controls = make_source(packed), Controls(toggles, overrides, self._fits[packed.layout][1])
            if is_alone:
                return packed, source, controls
            if (company := self._companies.get(packed.layout)) is None:
                company = self._companies[packed.layout] = DistributedStep(config, self._objectives, packed)
            source = company.source(source, packed)
        return packed, source, company.agree(call, packed, controls)

    def _run(
        self, handover: Donation, packed: PackedState, source: Source, controls: Controls
    ) -> tuple[TrainState, Any]:
        handover.begin(packed)
        infos = None
        if self._whole and isinstance(source, LossGrads) and not is_transformed():
            infos = self._whole.play(packed, source.args, controls, handover.write)
        if infos is None:
            _, infos = play_losses(self._config, packed, source, controls, self._engine(packed), handover.write)
        for key, info in infos.items():
            self._watches[key].observe(info)
        state = handover.finish()
        if controls.pool:
            self._companies[packed.layout].exchange.know(handover.packed)
        return state, infos.get(None, infos)

    def _open(self, state: TrainState) -> PackedState:
        """A state's contents, laid out for this step."""
        check_state(state, "A step")
        check_not_capturing()
        packed = state._current()
        layout = packed.layout
        layout.model.check_unchanged(packed.devices)
        if layout not in self._fits:
            self._remember(packed, refit(self._config, packed))
        if other := self._fits[layout][0]:
            packed = converted(self._config, state, other)
        if packed.layout.dynamic:
            return packed
        scale = constant(self._config.loss_scale.init_scale, torch.float32, packed.scalar_device)
        return packed.replace(scales={key: own._replace(scale=scale) for key, own in packed.scales.items()})

    def _remember(self, packed: PackedState, fitted: Layout) -> None:
        leaf_factors = resolve_leaf_factors(self._config.resolved, fitted.model.index, as_given(packed), fitted.members)
        self._fits[packed.layout] = (fitted, leaf_factors)
        self._fits[fitted] = (None, leaf_factors)

    def _engine(self, packed: PackedState) -> Backend:
        if is_transformed():
            return ReferenceUpdate
        return partial(self._packed.job, values=BLOCK * sum(group.shape[0] for group in packed.flat_buffers))
