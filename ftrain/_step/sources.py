"""Where a step's gradients come from: its losses, or in `step.update`, the caller."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _torch
from .._autodiff.accumulation import accumulate
from .._autodiff.objective import Evaluation, Objective
from .._autodiff.rng import derive_seed
from .._loss_scale import check_scale
from .._messages import describe, warn
from .._paths import mismatch
from .._state.contents import Contents
from .._state.layout import LossKey
from .._tensors import alias, constant, is_readable, send
from .._zero import read_gradients
from .options import Loss, Options


class Computed:
    def __init__(
        self, options: Options, objectives: Mapping[LossKey, Objective], args: Sequence[Any], contents: Contents
    ) -> None:
        if options.policy.compute == torch.float16 and _torch.is_differentiating():
            raise RuntimeError(
                "An fp16 step can't be differentiated: small meta-gradients vanish in fp16, and no loss scale protects "
                'them. Use precision="fp32" for the inner step.'
            )
        self.options, self.objectives, self.args = options, objectives, args

    def scale(self, contents: Contents, loss: Loss) -> Tensor:
        return contents.scales[loss.key].scale

    def evaluate(
        self, contents: Contents, loss: Loss, wanted: Sequence[int], moved: Mapping[int, Tensor]
    ) -> Evaluation:
        """At the state's weights, but for the master weights in `moved`. Each call draws the same random numbers."""
        weights = contents.weights(low_precision=True)
        for i, master in moved.items():
            weights[i] = master.to(weights[i].dtype)

        def part(args: Sequence[Any], buffers: dict[str, Tensor], scale: Tensor, number: int) -> Evaluation:
            seed = derive_seed(contents.seed, contents.calls, loss.key, number)
            return self.objectives[loss.key].evaluate(contents, weights, buffers, args, wanted, scale, seed)

        evaluation = accumulate(
            part, self.args, contents.buffers, self.scale(contents, loss), self.options.batch_weight
        )
        if evaluation.loss is not None and not evaluation.grads:
            warn(
                f"{loss} reaches none of the leaves that it trains, so nothing changes. Likely causes: it runs under "
                "torch.no_grad() or inference_mode, it passes through .detach(), .item() or torch.tensor(...), or it "
                "uses another model or tensors than the params that it is given."
            )
        return evaluation


class Given:
    def __init__(self, options: Options, grads: Any, scale: Any, contents: Contents) -> None:
        if any(part.ascent for part in options.program.parts):
            raise TypeError("sam evaluates the loss a second time, so it needs a whole step, not an update alone.")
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


def _read_scale(value: Any, home: torch.device) -> Tensor:
    if not isinstance(value, Tensor):
        return constant(check_scale(value, "scale"), torch.float32, home)
    if value.numel() != 1:
        raise ValueError(f"scale must be a number or a 0-d tensor, not {describe(value)}.")
    if is_readable(value):
        check_scale(value.item(), "scale")
    return send(alias(value).reshape(()).float(), home)
