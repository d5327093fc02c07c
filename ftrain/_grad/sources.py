"""Where a step's gradients come from: its losses, or in `step.update`, the caller."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from itertools import compress
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor

from .. import tree
from .._base.errors import describe, warn
from .._base.modes import is_differentiating, is_transformed
from .._base.paths import mismatch
from .._base.tensors import HALF_DTYPES, alias, constant, is_readable, to_device_async
from .._base.zero import read_gradients
from .._modules.mutable_value import Buffers
from .._state.layout import LossKey
from .._state.loss_scale import check_scale
from .._state.packed import PackedState
from .._state.streams import Stream
from .accumulation import accumulate
from .examples import Examples
from .forward import LossOutput
from .keywords import refuse_keyword_batch
from .leaves import ConstantCache
from .nonfinite import stop_gradient_if_nonfinite
from .objective import LossSpec, Objective
from .per_example import clipped_mean


class LossGrads:
    """The gradients of a step's losses on one call's arguments."""

    def __init__(
        self, objectives: Mapping[LossKey, Objective], args: Sequence[Any], toggles: Mapping[str, Tensor | None]
    ) -> None:
        self.objectives, self.args, self.toggles = objectives, args, toggles
        self._cache: ConstantCache | None = [] if len(objectives) > 1 else None
        self._last: tuple[list[Any], list[Tensor]] | None = None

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
            return self.evaluate_at(packed, key, wrt, weights, self.args)
        evaluate = partial(self.evaluate_at, packed, key, wrt)
        return stop_gradient_if_nonfinite(evaluate, weights, self.args, self._leaf_toggles(packed, key))

    def evaluate_at(
        self, packed: PackedState, key: LossKey, wrt: Sequence[int], weights: Sequence[Tensor], args: Sequence[Any]
    ) -> LossOutput:
        """The mean over the microbatches in `args`, or with `per_example`, the clipped mean over the examples."""
        objective, scale = self.objectives[key], self.scale(packed, key)

        def microbatch(args: Sequence[Any], buffers: Buffers, scale: Tensor, number: int) -> LossOutput:
            stream = Stream.of(packed, key, number)
            return objective.evaluate(packed, weights, buffers, args, wrt, scale, stream, cache=self._cache)

        if clip := objective.per_example:
            refuse_keyword_batch(args, "per_example")
            examples = Examples(objective, key, packed, weights, wrt, scale, keeps_buffers=True)
            output = clipped_mean(clip, examples, args, self._leaf_toggles(packed, key))
        else:
            output = accumulate(microbatch, args, packed.buffers, scale, objective.batch_weight)
            if type(output.aux) is list and is_transformed() and not tree.leaves(output.aux):
                output = output._replace(aux=None)  # vmap can't return a list of Nones
        if output.loss is not None and not output.grads:
            warn_of_no_gradient(objective.spec)
        return output

    def _weights_for_loss(self, packed: PackedState) -> list[Tensor]:
        """With several losses, only the groups that were updated since the last one are read again."""
        if self._cache is None or self._last is None or packed.layout.mutable:
            weights = packed.weights(low_precision=True)
        else:
            before, weights = self._last
            updated = compress(packed.flat_buffers, map(operator.is_not, packed.flat_buffers.values(), before))
            for i, weight in packed.weights_of(updated, low_precision=True).items():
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
    """The gradients that `step.update` was given, by leaf id, and the scale of each loss."""

    def __init__(self, grads: dict[int, Tensor], scales: Mapping[LossKey, Tensor]) -> None:
        self.grads, self.scales = grads, scales

    @classmethod
    def read(cls, packed: PackedState, grads: Any, scale: Any) -> Self:
        """Check the user's arguments against the state."""
        layout = packed.layout
        by_leaf = read_gradients(layout.model.index, grads, layout.expected(packed.devices))
        scales = scale if isinstance(scale, Mapping) else dict.fromkeys(layout.losses, scale)
        if set(scales) != set(layout.losses):
            raise mismatch("scale", list(map(str, layout.losses)), list(map(str, scales)))
        return cls(by_leaf, {key: _read_scale(value, packed.scalar_device) for key, value in scales.items()})

    def scale(self, packed: PackedState, key: LossKey) -> Tensor:
        return self.scales[key]

    def value_and_grad(
        self, packed: PackedState, key: LossKey, wrt: Sequence[int], moved: Mapping[int, Tensor]
    ) -> LossOutput:
        grads = self.grads if len(wrt) == len(packed.devices) else {i: self.grads[i] for i in wrt if i in self.grads}
        return LossOutput(None, None, grads, packed.buffers)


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
