"""`make_train_step`, and the order of things in a step."""

import weakref
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal, TypeAlias

import torch
from torch.distributed.device_mesh import DeviceMesh

from .. import _torch
from .._autodiff.objective import Autodiff, Objective
from .._autodiff.per_example import ClipPerExample
from .._capture import check_not_capturing
from .._distributed.placing import Shard
from .._interrupts import shielded
from .._loss_scale import DynamicScale, as_loss_scale
from .._nesting import check_not_nested
from .._precision import Policy, as_policy
from .._state.contents import Contents
from .._state.group import BLOCK
from .._state.layout import Layout
from .._state.train_state import TrainState, check_state
from .._tensors import constant, own_modes
from .._update.job import Engine
from .._update.packed import PackedEngine
from .._update.reference import ReferenceJob
from ..optim import Spec
from ..optim._controls import Active, Overrides, read_active, read_hyper
from ..optim._spec import program_of
from ..optim._traits import Traits, resolve_traits
from .company import Company, together
from .fit import as_given, converted, refit
from .gradients import of_batch, of_examples
from .handover import Handover
from .init import first_state
from .options import Options, read_losses
from .round import Controls, play_losses
from .skips import SkipWatch
from .sources import Computed, Given, Source
from .summary import Summary
from .whole import WholeStep

MakeSource: TypeAlias = Callable[[Contents], Source]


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
    program, policy = program_of(opt_spec, "opt_spec"), as_policy(precision)
    losses, scale = read_losses(loss_fn, program), as_loss_scale(loss_scale, policy)
    return TrainStep(
        Options(losses, program, policy, scale, batch_weight, per_example, unused, jit, donate, autodiff, mesh, shard)
    )


class TrainStep:
    """What `make_train_step` returns. It holds caches, and nothing that a result depends on."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._objectives = {
            loss.key: Objective(loss.function, options.autodiff, options.policy) for loss in options.losses
        }
        self._watches = {loss.key: SkipWatch(str(loss)) for loss in options.losses}
        self._packed = PackedEngine("update" if options.jit is True else options.jit, options.donate)
        self._whole = WholeStep(options, self._objectives) if options.jit is True else None
        self._fits: weakref.WeakKeyDictionary[Layout, tuple[Layout | None, Traits]] = weakref.WeakKeyDictionary()
        """For each layout seen: the one to convert it to, if any, and what the spec says of its leaves."""
        self._companies: weakref.WeakKeyDictionary[Layout, Company] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainStep, (self._options,)

    def __repr__(self) -> str:
        return str(Summary(self._options, self._objectives, self._packed, self._whole))

    def _repr_html_(self) -> str:
        return Summary(self._options, self._objectives, self._packed, self._whole).html()

    @own_modes()
    def init(self, params: Any, *, seed: int | None = None) -> TrainState:
        """The first state, with its own copy of the trainable weights.

        Args:
            params: A pytree of tensors, an `nn.Module`, or a pytree holding modules. Or a `TrainState`, from which all
                that still fits carries over: for changing optimizers, or unfreezing, in the middle of a run.
            seed: Decides the random numbers of every step. The default is `torch.initial_seed()`.
        """
        state = first_state(self._options, params, seed)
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
        source = partial(Computed, self._options, self._objectives, args, active=active)
        return self._advance("step", state, source, active, hyper)

    def update(
        self, state: TrainState, grads: Any, *, scale: Any = 1.0, active: Active = None, hyper: Overrides = None
    ) -> tuple[TrainState, Any]:
        """The second half of a step alone: divide `grads` by `scale`, check, clip and update.

        `grads` is shaped like `state.params`, and a leaf of it may be None or a `Zero`. With a dict of losses, `scale`
        may be a dict too. A dynamic loss scale moves as in a whole step.
        """
        return self._advance("step.update", state, partial(Given, self._options, grads, scale), active, hyper)

    def grad(self, state: TrainState, *args: Any) -> Any:
        """The unscaled gradients that a step would compute, shaped like `state.params`.

        A leaf that is frozen or not reached has a `Zero`. With a dict of losses each leaf has the gradient of its own
        loss, and every loss is taken at the state's weights.
        """
        with shielded(), own_modes():
            make_source = partial(Computed, self._options, self._objectives, args)
            contents, source, _ = self._begin("step.grad", state, make_source, None, None)
            assert isinstance(source, Computed)
            return of_batch(self._options, contents, source)

    def per_example_grad(self, state: TrainState, batch: Any, *args: Any, chunk_size: int | None = None) -> Any:
        """Like `grad`, for each row of `batch` by itself: every gradient has a leading batch axis.

        `loss_fn` gets batches of one row, and `args` whole. `chunk_size` rows are in memory at a time.
        """
        with shielded(), own_modes():
            contents = self._open(state)
            if contents.layout.places:
                raise ValueError("per_example_grad needs whole weights, and this state's are spread over the ranks.")
            return of_examples(self._options, self._objectives, contents, (batch, *args), chunk_size)

    def _advance(
        self, call: str, state: TrainState, make_source: MakeSource, active: Active, hyper: Overrides
    ) -> tuple[TrainState, Any]:
        handover = Handover(state, self._options.donate and not _torch.transform_level())
        try:
            with shielded(), own_modes():
                return self._run(handover, *self._begin(call, state, make_source, active, hyper))
        except BaseException as error:
            handover.rescue(error)
            raise

    def _begin(
        self, call: str, state: TrainState, make_source: MakeSource, active: Active, hyper: Overrides
    ) -> tuple[Contents, Source, Controls]:
        """Everything is checked, here and on the other ranks, before anything is written."""
        check_state(state, "A step")
        options, is_alone = self._options, self._options.mesh is None and not state._layout.places
        with nullcontext() if is_alone else together(options, state._layout):
            contents = self._open(state)
            toggles, overrides = read_active(options.program, active), read_hyper(options.program, hyper)
            source, controls = make_source(contents), Controls(toggles, overrides, self._fits[contents.layout][1])
            if is_alone:
                return contents, source, controls
            if (company := self._companies.get(contents.layout)) is None:
                company = self._companies[contents.layout] = Company(options, self._objectives, contents)
            source = company.source(source, contents)
        return contents, source, company.agree(call, contents, controls)

    def _run(
        self, handover: Handover, contents: Contents, source: Source, controls: Controls
    ) -> tuple[TrainState, Any]:
        handover.begin(contents)
        infos = None
        if self._whole and isinstance(source, Computed) and not _torch.transform_level():
            infos = self._whole.play(contents, source.args, controls, handover.write)
        if infos is None:
            _, infos = play_losses(self._options, contents, source, controls, self._engine(contents), handover.write)
        for key, info in infos.items():
            self._watches[key].observe(info)
        state = handover.finish()
        if controls.pool:
            self._companies[contents.layout].exchange.know(handover.contents)
        return state, infos.get(None, infos)

    def _open(self, state: TrainState) -> Contents:
        """A state's contents, laid out for this step."""
        check_state(state, "A step")
        check_not_nested("A step")
        check_not_capturing()
        contents = state._current()
        layout = contents.layout
        layout.model.check_unchanged(contents.devices)
        if layout not in self._fits:
            self._remember(contents, refit(self._options, contents))
        if other := self._fits[layout][0]:
            contents = converted(self._options, state, other)
        if contents.layout.dynamic:
            return contents
        scale = constant(self._options.loss_scale.init_scale, torch.float32, contents.home)
        return contents.but(scales={key: own._replace(scale=scale) for key, own in contents.scales.items()})

    def _remember(self, contents: Contents, fitted: Layout) -> None:
        traits = resolve_traits(self._options.program, fitted.model.index, as_given(contents), fitted.members)
        self._fits[contents.layout] = (fitted, traits)
        self._fits[fitted] = (None, traits)

    def _engine(self, contents: Contents) -> Engine:
        if _torch.transform_level():
            return ReferenceJob
        return partial(self._packed.job, values=BLOCK * sum(group.shape[0] for group in contents.columns))
