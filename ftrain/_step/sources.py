"""Where a step's gradients come from: its losses, or in `step.update`, the caller."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _torch, tree
from .._autodiff.accumulation import accumulate
from .._autodiff.examples import Examples
from .._autodiff.members import own_draws
from .._autodiff.objective import Evaluation, Objective
from .._autodiff.per_example import clipped_mean
from .._autodiff.quarantine import quarantined
from .._autodiff.rng import derive_seed
from .._loss_scale import check_scale
from .._messages import describe, listing, warn
from .._paths import mismatch
from .._state.contents import Contents
from .._state.layout import LossKey
from .._tensors import alias, constant, is_readable, send
from .._zero import read_gradients
from ..optim._controls import Active, read_active
from .options import Loss, Options


class Computed:
    def __init__(
        self,
        options: Options,
        objectives: Mapping[LossKey, Objective],
        args: Sequence[Any],
        contents: Contents,
        active: Active = None,
    ) -> None:
        if options.policy.compute == torch.float16 and _torch.is_differentiating():
            raise RuntimeError(
                "An fp16 step can't be differentiated: small meta-gradients vanish in fp16, and no loss scale protects "
                'them. Use precision="fp32" for the inner step.'
            )
        _check_transformable(options)
        _warn_of_ignored_edits(contents)
        self.options, self.objectives, self.args, self.active = options, objectives, args, active

    def scale(self, contents: Contents, loss: Loss) -> Tensor:
        return contents.scales[loss.key].scale

    def evaluate(
        self, contents: Contents, loss: Loss, wanted: Sequence[int], moved: Mapping[int, Tensor]
    ) -> Evaluation:
        """At the state's weights, but for the master weights in `moved`. Each call draws the same random numbers."""
        weights = contents.weights(low_precision=True)
        for i, master in moved.items():
            weights[i] = master.to(weights[i].dtype)
        evaluate = partial(self.evaluate_at, contents, loss, wanted)
        if _torch.is_differentiating():
            return quarantined(evaluate, weights, self.args, self._toggles(contents, loss))
        return evaluate(weights, self.args)

    def evaluate_at(
        self, contents: Contents, loss: Loss, wanted: Sequence[int], weights: Sequence[Tensor], args: Sequence[Any]
    ) -> Evaluation:
        objective, scale = self.objectives[loss.key], self.scale(contents, loss)

        def part(args: Sequence[Any], buffers: dict[str, Tensor], scale: Tensor, number: int) -> Evaluation:
            parts = (contents.seed, contents.calls, loss.key, number)
            with own_draws(*parts):
                return objective.evaluate(contents, weights, buffers, args, wanted, scale, derive_seed(*parts))

        if clip := self.options.per_example:
            examples = Examples(objective, loss.key, contents, weights, wanted, scale, keeps_buffers=True)
            evaluation = clipped_mean(clip, examples, args, self._toggles(contents, loss))
        else:
            evaluation = accumulate(part, args, contents.buffers, scale, self.options.batch_weight)
            if _torch.transform_level() and type(evaluation.aux) is list and not tree.leaves(evaluation.aux):
                evaluation = replace(evaluation, aux=None)  # vmap can't return a list of Nones
        if evaluation.loss is not None and not evaluation.grads:
            warn_of_no_gradient(loss)
        return evaluation

    def _toggles(self, contents: Contents, loss: Loss) -> dict[int, Tensor]:
        """Whether each leaf is active, for those where tensors decide."""
        toggles = read_active(self.options.program, self.active)
        found = {}
        for i, parts in contents.layout.parts_of.items() if any(own is not None for own in toggles.values()) else ():
            flags: list[Any] = [toggles[name] for name in parts if name in toggles and name in loss.parts]
            if flags and all(flag is not None for flag in flags):
                found[i] = reduce(operator.or_, (send(flag, contents.home) for flag in flags))
        return found


class Given:
    def __init__(self, options: Options, grads: Any, scale: Any, contents: Contents) -> None:
        if any(part.ascent for part in options.program.parts):
            raise TypeError("sam evaluates the loss a second time, so it needs a whole step, not an update alone.")
        _check_transformable(options)
        layout = contents.layout
        self.grads = read_gradients(layout.model.index, grads, layout.expected(contents.devices))
        scales = scale if isinstance(scale, Mapping) else dict.fromkeys(layout.losses, scale)
        if set(scales) != set(layout.losses):
            raise mismatch("scale", list(map(str, layout.losses)), list(map(str, scales)))
        self.scales = {key: _read_scale(value, contents.home) for key, value in scales.items()}

    def scale(self, contents: Contents, loss: Loss) -> Tensor:
        return self.scales[loss.key]

    def evaluate(
        self, contents: Contents, loss: Loss, wanted: Sequence[int], moved: Mapping[int, Tensor]
    ) -> Evaluation:
        is_all = len(wanted) == len(contents.devices)
        grads = self.grads if is_all else {i: self.grads[i] for i in wanted if i in self.grads}
        return Evaluation(None, None, grads, contents.buffers)


Source: TypeAlias = Computed | Given


def warn_of_no_gradient(loss: Loss) -> None:
    warn(
        f"{loss} reaches none of the leaves that it trains, so nothing changes. Likely causes: it runs under "
        "torch.no_grad() or inference_mode, it passes through .detach(), .item() or torch.tensor(...), or it "
        "uses another model or tensors than the params that it is given."
    )


def _warn_of_ignored_edits(contents: Contents) -> None:
    """Once a run is under way, a module's own weights are free for other uses, such as evaluating a checkpoint."""
    if _torch.transform_level():
        return
    layout, model = contents.layout, contents.layout.model
    model.warn_of_toggles(layout.parts_of)
    loaded = [i for i in model.reading.loaded(model.own) if i in layout.parts_of and i not in layout.places]
    if not loaded or contents.calls or not model.reading.is_latest(model.owners[loaded[0]][0].module):
        return
    weights = contents.weights()
    pairs = {i: (model.own(i).to(weights[i]), weights[i]) for i in loaded if not weights[i].is_meta}
    if lost := [layout.paths[i] for i, pair in pairs.items() if not torch.equal(*pair)]:
        warn(
            f"The module's {listing(lost)} changed after init, as by load_state_dict, but the state has its own copy "
            "and trains from the earlier values. Load the weights first, and then call step.init(model)."
        )


def _check_transformable(options: Options) -> None:
    for part in options.program.parts if _torch.transform_level() else ():
        if part.optimizer and part.optimizer.scope == "external":
            raise RuntimeError(
                f"{part.optimizer!r} works in place and on the host, so it can't run inside a torch.func transform. "
                "Use one of ftrain's own optimizers."
            )


def _read_scale(value: Any, home: torch.device) -> Tensor:
    if not isinstance(value, Tensor):
        return constant(check_scale(value, "scale"), torch.float32, home)
    if value.numel() != 1:
        raise ValueError(f"scale must be a number or a 0-d tensor, not {describe(value)}.")
    if is_readable(value):
        check_scale(value.item(), "scale")
    return send(alias(value).reshape(()).float(), home)
