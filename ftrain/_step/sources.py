"""Where a step's gradients come from: its losses, or in `step.update`, the caller."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import tree
from .._base.errors import describe, listing, warn
from .._base.generators import fold_in
from .._base.modes import is_differentiating, is_transformed
from .._base.paths import mismatch
from .._base.tensors import alias, constant, is_readable, to_device_async
from .._base.zero import read_gradients
from .._grad.accumulation import accumulate
from .._grad.examples import Examples
from .._grad.nonfinite import stop_gradient_if_nonfinite
from .._grad.objective import LossOutput, Objective
from .._grad.per_example import clipped_mean
from .._grad.per_member_rng import per_member_rng
from .._optim_core.controls import Active, read_active
from .._state.layout import LossKey
from .._state.loss_scale import check_scale
from .._state.packed import PackedState
from .config import LossSpec, StepConfig


class LossGrads:
    def __init__(
        self,
        config: StepConfig,
        objectives: Mapping[LossKey, Objective],
        args: Sequence[Any],
        packed: PackedState,
        active: Active = None,
    ) -> None:
        if config.policy.compute == torch.float16 and is_differentiating():
            raise RuntimeError(
                "An fp16 step can't be differentiated: small meta-gradients vanish in fp16, and no loss scale protects "
                'them. Use precision="fp32" for the inner step.'
            )
        _check_transformable(config)
        _warn_of_ignored_edits(packed)
        self.config, self.objectives, self.args, self.active = config, objectives, args, active

    def scale(self, packed: PackedState, loss: LossSpec) -> Tensor:
        return packed.scales[loss.key].scale

    def evaluate(
        self, packed: PackedState, loss: LossSpec, wrt: Sequence[int], moved: Mapping[int, Tensor]
    ) -> LossOutput:
        """At the state's weights, but for the master weights in `moved`. Each call draws the same random numbers."""
        weights = packed.weights(low_precision=True)
        for i, master in moved.items():
            weights[i] = master.to(weights[i].dtype)
        evaluate = partial(self.evaluate_at, packed, loss, wrt)
        if is_differentiating():
            return stop_gradient_if_nonfinite(evaluate, weights, self.args, self._toggles(packed, loss))
        return evaluate(weights, self.args)

    def evaluate_at(
        self, packed: PackedState, loss: LossSpec, wrt: Sequence[int], weights: Sequence[Tensor], args: Sequence[Any]
    ) -> LossOutput:
        objective, scale = self.objectives[loss.key], self.scale(packed, loss)

        def part(args: Sequence[Any], buffers: dict[str, Tensor], scale: Tensor, number: int) -> LossOutput:
            parts = (packed.seed, packed.calls, loss.key, number)
            with per_member_rng(*parts):
                return objective.evaluate(packed, weights, buffers, args, wrt, scale, fold_in(*parts))

        if clip := self.config.per_example:
            examples = Examples(objective, loss.key, packed, weights, wrt, scale, keeps_buffers=True)
            evaluation = clipped_mean(clip, examples, args, self._toggles(packed, loss))
        else:
            evaluation = accumulate(part, args, packed.buffers, scale, self.config.batch_weight)
            if is_transformed() and type(evaluation.aux) is list and not tree.leaves(evaluation.aux):
                evaluation = replace(evaluation, aux=None)  # vmap can't return a list of Nones
        if evaluation.loss is not None and not evaluation.grads:
            warn_of_no_gradient(loss)
        return evaluation

    def _toggles(self, packed: PackedState, loss: LossSpec) -> dict[int, Tensor]:
        """Whether each leaf is active, for those where tensors decide."""
        toggles = read_active(self.config.resolved, self.active)
        found = {}
        for i, parts in packed.layout.partitions_of.items() if any(own is not None for own in toggles.values()) else ():
            flags: list[Any] = [toggles[name] for name in parts if name in toggles and name in loss.partitions]
            if flags and all(flag is not None for flag in flags):
                found[i] = reduce(operator.or_, (to_device_async(flag, packed.scalar_device) for flag in flags))
        return found


class ExternalGrads:
    def __init__(self, config: StepConfig, grads: Any, scale: Any, packed: PackedState) -> None:
        if any(partition.sam for partition in config.resolved.partitions):
            raise TypeError("sam evaluates the loss a second time, so it needs a whole step, not an update alone.")
        _check_transformable(config)
        layout = packed.layout
        self.grads = read_gradients(layout.model.index, grads, layout.expected(packed.devices))
        scales = scale if isinstance(scale, Mapping) else dict.fromkeys(layout.losses, scale)
        if set(scales) != set(layout.losses):
            raise mismatch("scale", list(map(str, layout.losses)), list(map(str, scales)))
        self.scales = {key: _read_scale(value, packed.scalar_device) for key, value in scales.items()}

    def scale(self, packed: PackedState, loss: LossSpec) -> Tensor:
        return self.scales[loss.key]

    def evaluate(
        self, packed: PackedState, loss: LossSpec, wrt: Sequence[int], moved: Mapping[int, Tensor]
    ) -> LossOutput:
        is_all = len(wrt) == len(packed.devices)
        grads = self.grads if is_all else {i: self.grads[i] for i in wrt if i in self.grads}
        return LossOutput(None, None, grads, packed.buffers)


Source: TypeAlias = LossGrads | ExternalGrads


def warn_of_no_gradient(loss: LossSpec) -> None:
    warn(
        f"{loss} reaches none of the leaves that it trains, so nothing changes. Likely causes: it runs under "
        "torch.no_grad() or inference_mode, it passes through .detach(), .item() or torch.tensor(...), or it "
        "uses another model or tensors than the params that it is given."
    )


def _warn_of_ignored_edits(packed: PackedState) -> None:
    """Once a run is under way, a module's own weights are free for other uses, such as evaluating a checkpoint."""
    if is_transformed():
        return
    layout, model = packed.layout, packed.layout.model
    model.warn_of_toggles(layout.partitions_of)
    loaded = [i for i in model.reading.loaded(model.own) if i in layout.partitions_of and i not in layout.shard_specs]
    if not loaded or packed.calls or not model.reading.is_latest(model.owners[loaded[0]][0].module):
        return
    weights = packed.weights()
    pairs = {i: (model.own(i).to(weights[i]), weights[i]) for i in loaded if not weights[i].is_meta}
    if lost := [layout.paths[i] for i, pair in pairs.items() if not torch.equal(*pair)]:
        warn(
            f"The module's {listing(lost)} changed after init, as by load_state_dict, but the state has its own copy "
            "and trains from the earlier values. Load the weights first, and then call step.init(model)."
        )


def _check_transformable(config: StepConfig) -> None:
    for partition in config.resolved.partitions if is_transformed() else ():
        if partition.optimizer and partition.optimizer.scope == "external":
            raise RuntimeError(
                f"{partition.optimizer!r} works in place and on the host, so it can't run inside a torch.func "
                "transform. Use one of ftrain's own optimizers."
            )


def _read_scale(value: Any, scalar_device: torch.device) -> Tensor:
    if not isinstance(value, Tensor):
        return constant(check_scale(value, "scale"), torch.float32, scalar_device)
    if value.numel() != 1:
        raise ValueError(f"scale must be a number or a 0-d tensor, not {describe(value)}.")
    if is_readable(value):
        check_scale(value.item(), "scale")
    return to_device_async(alias(value).reshape(()).float(), scalar_device)
