"""A loss function, and the choice of the engine that differentiates it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from torch import Tensor

from .._base.modes import NO_CONTEXT, is_transformed
from .._base.precision import Policy
from .._modules.binding import check_modules
from .._modules.mutable import Mutable
from .._modules.mutable_value import Buffers
from .._state.flat_group import FlatGroup
from .._state.layout import LossKey
from .._state.loss_scale import LossScale
from .._state.packed import PackedState
from .._state.streams import Stream
from .emulation import Emulation
from .engines import Differentiated, Sink, by_autograd, by_func
from .errors import NeedsGuard
from .fallback import explain, fallback_reason, may_be_funcs_fault
from .forward import Forward, ForwardPlan, LossOutput
from .kept_tensors import KeptTensors
from .leaves import ConstantCache
from .shared_input import SharedInput
from .snapshot import snapshot

Autodiff: TypeAlias = Literal["auto", "func", "autograd"]
SHARED: LossKey = ()
"""The key of the shared pass among a step's objectives. No loss can have it."""


@dataclass
class Running:
    """The losses that a call runs."""

    wrt: Mapping[LossKey, Sequence[int]]
    """In their order, the ids of the leaves that each is differentiated for."""
    overwrites: bool = False
    """Whether an update may overwrite the weights."""
    repeats: bool = True
    """Whether a loss may be evaluated more than once."""
    calls: int = 0
    """How many eager calls have run these losses."""


@dataclass(frozen=True)
class LossSpec:
    key: LossKey
    function: Callable[..., Any]
    partitions: tuple[str, ...]
    """The partitions that the loss trains."""
    every: int = 1
    policy: Policy | None = None
    """None for the step's."""
    loss_scale: LossScale | None = None

    def __str__(self) -> str:
        if self.key == SHARED:
            return "The shared function"
        return "The loss" if self.key is None else f"The loss {self.key!r}"


@dataclass(eq=False)
class Objective:
    """One loss of a step. What it remembers from call to call changes how a gradient is found, never its value."""

    spec: LossSpec
    loss_fn: Callable[..., Any]
    """The spec's function, or a wrapper of it in a trace or a diagnosis."""
    autodiff: Autodiff
    policy: Policy
    batch_weight: Callable[..., Any] | None
    per_example: Any
    """A `ClipPerExample`, or None."""
    is_traced: bool
    """Whether the step is compiled with `jit=True`, whose warm-up run must take the same engine as the trace."""
    mutable: Mutable
    static_scale: float | None
    """None if the loss scale is dynamic, and so is the state's."""
    has_modules: bool | None = None
    """Whether the params last seen hold modules."""
    fallback: str | None = None
    """Why `"auto"` left torch.func."""
    unmappable: str | None = None
    """Why per-example gradients left vmap for a loop."""
    forward_type: type[Forward] = Forward
    _plans: weakref.WeakKeyDictionary[FlatGroup, ForwardPlan] = field(default_factory=weakref.WeakKeyDictionary)
    """By a state's first group, which stands for its layout and devices."""

    @property
    def is_mappable(self) -> bool:
        return self.autodiff != "autograd" and not self.fallback and not self.unmappable

    def __str__(self) -> str:
        if self.autodiff != "auto":
            return f"{'torch.func' if self.autodiff == 'func' else 'autograd'}, as asked"
        if self.fallback:
            engine = f"autograd, because {self.fallback}"
        elif self.is_traced or (self.per_example and self.is_mappable) or self.has_modules is False:
            engine = "torch.func, which has served so far"
        else:
            engine = (
                "autograd, because the params hold modules"
                if self.has_modules
                else "autograd for modules, torch.func for pytrees"
            )
        return f"{engine}; one example at a time, because {self.unmappable}" if self.unmappable else engine

    def plan(self, packed: PackedState) -> ForwardPlan:
        group = next(iter(packed.flat_buffers))
        if (plan := self._plans.get(group)) is None:
            plan = self._plans[group] = ForwardPlan(
                packed,
                self.spec.key,
                self.spec.partitions,
                self.policy,
                self.mutable.on(packed.layout.model),
                bool(self.spec.policy),
            )
        return plan

    def weights(self, packed: PackedState) -> list[Tensor]:
        """Every leaf, in the dtype in which this loss gets it."""
        if not self.spec.policy:
            return packed.forward_weights()
        halves = set(self.plan(packed).half_leaf_ids)
        return [weight.to(self.policy.compute) if i in halves else weight for i, weight in enumerate(packed.weights())]

    def evaluate(
        self,
        packed: PackedState,
        weights: Sequence[Tensor],
        buffers: Buffers,
        args: Sequence[Any],
        wrt: Sequence[int],
        scale: Tensor,
        stream: Stream,
        *,
        keeps_buffers: bool = False,
        can_retry: bool = False,
        sink: Sink | None = None,
        cache: ConstantCache | None = None,
        shared: Callable[[Sequence[int]], SharedInput] | None = None,
        kept: KeptTensors | None = None,
        engine: Callable[..., Differentiated] | None = None,
    ) -> LossOutput:
        """The loss at `weights`, and its gradients for the leaves in `wrt`.

        It changes nothing, so it can be called again at other weights, and then draws the same random numbers.
        With `keeps_buffers`, a pass that changes a buffer is refused. `can_retry` is whether the caller, should this
        fail under the caller's own vmap, will call again without that vmap. `shared` gives the shared pass's
        result, for a pass in which the leaves with the given ids require grad. `engine` replaces the usual two.
        """
        if self.batch_weight:  # it is the user's code, and has run since the step looked at the modules
            check_modules(packed.layout.model, packed.devices)
        plan = self.plan(packed)

        def run(engine: Callable[..., Differentiated], *options: Any) -> LossOutput:
            given = shared(plan.tracked(wrt)) if shared else None
            forward = self.forward_type(plan, self.loss_fn, args, packed, buffers, given, kept)
            emulates = plan.emulates or (given and given.graph and given.graph.is_emulated)
            with stream.forked(plan.generators), Emulation() if emulates else NO_CONTEXT, forward:
                return forward.finish(*engine(forward, weights, wrt, scale, *options), keeps_buffers)

        if engine:
            return run(engine)
        if is_transformed():
            if self.autodiff == "autograd":
                raise RuntimeError(
                    'autodiff="autograd" cannot run inside a torch.func transform. Use "auto" or "func".'
                )
            return _without_fallback(run, can_retry and self.autodiff == "auto")
        if self.autodiff == "func":
            return _without_fallback(run, False)

        restore_args, reason = snapshot(args), self.fallback
        self.has_modules = bool(packed.layout.model.sites)
        if self.autodiff == "auto" and not reason and (self.is_traced or not self.has_modules):
            try:
                return run(by_func, True)
            except Exception as error:
                if not may_be_funcs_fault(error):
                    raise
                reason = fallback_reason(error)
            restore_args()
        while True:  # each NeedsGuard comes with a change of the plan that can happen only once
            try:
                output, self.fallback = run(by_autograd, sink, cache), reason
                return output
            except NeedsGuard:
                plan.needs_guard = True
            restore_args()


def _without_fallback(run: Callable[..., LossOutput], can_retry: bool) -> LossOutput:
    try:
        return run(by_func, can_retry)
    except Exception as error:
        if may_be_funcs_fault(error):
            explain(error)
        raise
