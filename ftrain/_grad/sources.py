"""Where a step's gradients come from: its losses, or in `step.update`, the caller."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from itertools import compress, repeat
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor

from .. import tree
from .._base.errors import describe, warn
from .._base.modes import is_differentiating, is_tracing, is_transformed
from .._base.paths import mismatch
from .._base.tensors import HALF_DTYPES, alias, constant, is_readable, to_device_async
from .._base.zero import read_gradients
from .._modules.mutable_value import Buffers
from .._state.layout import LossKey
from .._state.loss_scale import check_scale
from .._state.packed import PackedState
from .._state.streams import Stream
from .accumulation import EvaluateMicrobatch, accumulate
from .engines import Sink
from .examples import Examples
from .forward import LossOutput
from .kept_tensors import KeptTensors
from .keywords import refuse_keyword_batch
from .leaves import ConstantCache
from .microbatches import Microbatches
from .nonfinite import stop_gradient_if_nonfinite
from .objective import SHARED, LossSpec, Objective, Running
from .per_example import clipped_mean
from .shared import SharedResults

UNMOVED: Mapping[int, Tensor] = types.MappingProxyType({})


class LossGrads:
    """The gradients of a step's losses on one call's arguments."""

    labels: tuple[int, ...] = ()
    """What tells this process's random streams from the other ranks'."""

    def __init__(
        self, objectives: Mapping[LossKey, Objective], args: Sequence[Any], toggles: Mapping[str, Tensor | None]
    ) -> None:
        self.objectives, self.args, self.toggles = objectives, args, toggles
        self._cache: ConstantCache | None = [] if len(objectives) > 1 else None
        self._last: tuple[list[Any], list[Tensor]] | None = None
        self._shared: SharedResults | None = None
        self._kept: KeptTensors | None = None
        self._is_one_pass = False

    def begin(self, running: Running) -> None:
        """Before the first loss. Kept tensors are looked for in the 1st, 2nd, 4th, 8th call and so on."""
        self._is_one_pass = len(running.wrt) == 1 and not running.repeats and SHARED not in self.objectives
        if len(running.wrt) + (SHARED in self.objectives) < 2 or is_transformed():
            return
        is_split = any(map(isinstance, self.args, repeat(Microbatches)))
        running.calls += not is_tracing()
        if running.calls.bit_count() == 1 and not is_tracing():
            self._kept = KeptTensors(running.wrt, is_split and SHARED in self.objectives)
        if SHARED in self.objectives:
            self._shared = SharedResults(self.objectives, running, self._kept, self.labels, is_split)

    def end_loss(self, key: LossKey, applied: Tensor) -> None:
        """After a loss's last evaluation, and before its update is written."""
        if self._shared:
            self._shared.end_loss(key, applied)

    def scale(self, packed: PackedState, key: LossKey) -> Tensor:
        """What the gradients are multiplied by."""
        if (static := self.objectives[key].static_scale) is not None and packed.layout.dynamic:
            return constant(static, torch.float32, packed.scalar_device)  # the state's may be another step's
        return packed.scales[key].scale

    def value_and_grad(
        self, packed: PackedState, key: LossKey, wrt: Sequence[int], moved: Mapping[int, Tensor]
    ) -> LossOutput:
        """Evaluate at the state's weights, with those in `moved` substituted. Calls draw the same random numbers."""
        objective = self.objectives[key]
        weights = objective.weights(packed) if objective.spec.policy else self._weights_for_loss(packed)
        for i, master in moved.items():
            weights[i] = master.to(weights[i].dtype)
        packed = packed.with_masters(moved) if moved and objective.policy.compute in HALF_DTYPES else packed
        if not is_differentiating():
            return self.evaluate_at(packed, key, wrt, weights, self.args, moved)
        evaluate = partial(self.evaluate_at, packed, key, wrt)
        return stop_gradient_if_nonfinite(evaluate, weights, self.args, self._leaf_toggles(packed, key))

    def evaluate_at(
        self,
        packed: PackedState,
        key: LossKey,
        wrt: Sequence[int],
        weights: Sequence[Tensor],
        args: Sequence[Any],
        moved: Mapping[int, Tensor] = UNMOVED,
    ) -> LossOutput:
        """The mean over the microbatches in `args`, or with `per_example`, the clipped mean over the examples."""
        objective, scale = self.objectives[key], self.scale(packed, key)
        if clip := objective.per_example:
            refuse_keyword_batch(args, "per_example")
            examples = Examples(objective, key, packed, weights, wrt, scale, keeps_buffers=True)
            output = clipped_mean(clip, examples, args, self._leaf_toggles(packed, key))
        else:

            def over_microbatches(evaluate: EvaluateMicrobatch, buffers: Buffers) -> LossOutput:
                return accumulate(
                    evaluate, args, buffers, scale, objective.batch_weight, partial(self._may_stream, key)
                )

            buffers = self._first_buffers(packed, key, weights, over_microbatches) if self._shared else packed.buffers
            output = over_microbatches(partial(self._microbatch, packed, key, wrt, weights, moved, None), buffers)
            if type(output.aux) is list and is_transformed() and not tree.leaves(output.aux):
                output = output._replace(aux=None)  # vmap can't return a list of Nones
        if output.loss is not None and not output.grads:
            warn_of_no_gradient(objective.spec)
        return output

    def _microbatch(
        self,
        packed: PackedState,
        key: LossKey,
        wrt: Sequence[int],
        weights: Sequence[Tensor],
        moved: Mapping[int, Tensor],
        sink: Sink | None,
        args: Sequence[Any],
        buffers: Buffers,
        scale: Tensor,
        number: int,
    ) -> LossOutput:
        shared = partial(self._shared.input_for, key, packed, weights, moved, args, number) if self._shared else None
        stream = Stream.of(packed, key, number, *self.labels)
        return self.objectives[key].evaluate(
            packed,
            weights,
            buffers,
            args,
            wrt,
            scale,
            stream,
            sink=sink,
            cache=self._cache,
            shared=shared,
            kept=self._kept,
        )

    def _may_stream(self, key: LossKey, knows_total: bool) -> bool:
        """Without the total weight a backward pass can't start from its share of the scale, and fp16 may overflow."""
        is_fp16 = self.objectives[key].policy.compute == torch.float16
        return self._is_one_pass and (knows_total or not is_fp16) and not is_transformed()

    def _first_buffers(
        self,
        packed: PackedState,
        key: LossKey,
        weights: Sequence[Tensor],
        over_microbatches: Callable[[EvaluateMicrobatch, Buffers], LossOutput],
    ) -> Buffers:
        """The buffers that a loss at `weights` begins with. Before the first loss, this runs the shared pass."""
        if not self._shared:
            return packed.buffers
        if not self._shared.has_started:
            has_own_precision = self.objectives[key].spec.policy is not None
            self._shared.start(packed, packed.forward_weights() if has_own_precision else weights, over_microbatches)
        return self._shared.begin_loss(packed)

    def _weights_for_loss(self, packed: PackedState) -> list[Tensor]:
        """With several losses, only the groups that were updated since the last one are read again."""
        if self._cache is None or self._last is None or packed.layout.mutable:
            weights = packed.forward_weights()
        else:
            before, weights = self._last
            updated = compress(packed.flat_buffers, map(operator.is_not, packed.flat_buffers.values(), before))
            for i, weight in packed.forward_weights_of(updated).items():
                weights[i] = weight
        if self._cache is not None:
            self._last = list(packed.flat_buffers.values()), weights
        return list(weights)

    def _leaf_toggles(self, packed: PackedState, key: LossKey) -> dict[int, Tensor]:
        """Whether each leaf is active, for the leaves whose partitions all have tensor toggles."""
        toggles = {name: self.toggles[name] for name in self.objectives[key].spec.partitions if name in self.toggles}
        found = {}
        for i, names in packed.layout.partitions_of.items() if any(t is not None for t in toggles.values()) else ():
            flags: list[Any] = [toggles[name] for name in names if name in toggles]
            if flags and all(flag is not None for flag in flags):
                found[i] = reduce(operator.or_, (to_device_async(flag, packed.scalar_device) for flag in flags))
        return found


class ExternalGrads:
    """What `step.update` was given: the gradients by leaf id, and each loss's scale and, if known, its output."""

    def __init__(
        self, grads: dict[int, Tensor], scales: Mapping[LossKey, Tensor], outputs: Mapping[LossKey, LossOutput]
    ) -> None:
        self.grads, self.scales, self.outputs = grads, scales, outputs

    @classmethod
    def read(cls, packed: PackedState, grads: Any, scale: Any, outputs: Mapping[LossKey, LossOutput]) -> Self:
        """Check the user's arguments against the state."""
        layout = packed.layout
        by_leaf = read_gradients(layout.model.index, grads, layout.expected(packed.devices))
        scales = scale if isinstance(scale, Mapping) else dict.fromkeys(layout.losses, scale)
        if set(scales) != set(layout.losses):
            raise mismatch("scale", list(map(str, layout.losses)), list(map(str, scales)))
        return cls(by_leaf, {key: _read_scale(value, packed.scalar_device) for key, value in scales.items()}, outputs)

    def begin(self, running: Running) -> None:
        pass

    def end_loss(self, key: LossKey, applied: Tensor) -> None:
        pass

    def scale(self, packed: PackedState, key: LossKey) -> Tensor:
        return self.scales[key]

    def value_and_grad(
        self, packed: PackedState, key: LossKey, wrt: Sequence[int], moved: Mapping[int, Tensor]
    ) -> LossOutput:
        grads = self.grads if len(wrt) == len(packed.devices) else {i: self.grads[i] for i in wrt if i in self.grads}
        return self._output(packed, key, grads)

    def _output(self, packed: PackedState, key: LossKey, grads: dict[int, Tensor]) -> LossOutput:
        if (output := self.outputs.get(key)) is None:
            return LossOutput(None, None, grads, packed.buffers)
        if output.loss is not None:
            return output._replace(grads=grads)
        flags = [to_device_async(grad.any(), packed.scalar_device) for grad in grads.values()]
        happened = torch.stack(flags).any() if flags else None  # the dense zeros of a loss that sat out are no step
        return LossOutput(None, output.aux, grads, packed.buffers, happened)


Source: TypeAlias = LossGrads | ExternalGrads


def warn_of_no_gradient(loss: LossSpec) -> None:
    warn(
        f"{loss} reaches none of the leaves that it trains, so nothing changes. Likely causes: it runs under "
        "torch.no_grad() or inference_mode, it passes through .detach(), .item() or torch.tensor(...), or it "
        "uses another model or tensors than the params that it is given."
    )


def _read_scale(value: Any, scalar_device: torch.device) -> Tensor:
    if not isinstance(value, Tensor):
        return constant(check_scale(value, "scale"), torch.float32, scalar_device)
    if value.numel() != 1:
        raise ValueError(f"scale must be a number or a 0-d tensor, not {describe(value)}.")
    if is_readable(value):
        check_scale(value.item(), "scale")
    return to_device_async(alias(value).reshape(()).float(), scalar_device)
