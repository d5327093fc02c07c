"""Gradients for the user: those that a step would compute, and each example's."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._autodiff.objective import Objective
from .._messages import listing
from .._state.contents import Contents
from .._state.layout import LossKey
from .._tensors import send
from .._zero import Zero
from .options import Options
from .sources import Computed


def of_batch(
    options: Options, objectives: Mapping[LossKey, Objective], contents: Contents, args: Sequence[Any]
) -> Any:
    layout, losses = contents.layout, options.losses
    for i, parts in layout.parts_of.items():
        if len(keys := [loss.key for loss in losses if set(parts) & set(loss.parts)]) > 1:
            raise ValueError(
                f"{layout.paths[i]!r} is trained by the losses {listing(keys)}, so it has no single gradient. "
                "Make a step of each loss, and call its grad."
            )
    grads: list[Any] = [Zero()] * len(layout.leaves)
    source = Computed(options, objectives, args, contents)
    for loss in losses:
        scale = source.scale(contents, loss)
        for i, grad in source.evaluate(contents, loss, layout.union(loss.parts), {}).grads.items():
            grads[i] = grad.to(layout.leaves[i].dtype) / send(scale, grad.device)
    return layout.model.index.unflatten(grads)


def of_examples(
    options: Options,
    objectives: Mapping[LossKey, Objective],
    contents: Contents,
    args: Sequence[Any],
    chunk_size: int | None,
) -> Any:
    raise NotImplementedError
