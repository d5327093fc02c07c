"""Gradients for the user: those that a step would compute, and each example's."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from .._autodiff.examples import Chunk, Examples
from .._autodiff.objective import Objective
from .._autodiff.rows import Rows, check_chunk_size
from .._messages import listing
from .._state.contents import Contents
from .._state.layout import Layout, LossKey
from .._tensors import send
from .._zero import Zero
from .options import Options
from .sources import Computed, warn_of_no_gradient


def of_batch(options: Options, contents: Contents, source: Computed) -> Any:
    layout, weights = contents.layout, contents.weights(low_precision=True)
    _check_one_loss_a_leaf(options, layout)
    grads: list[Any] = [Zero()] * len(layout.leaves)
    for loss in options.losses:
        scale = source.scale(contents, loss)
        for i, grad in source.evaluate_at(contents, loss, layout.union(loss.parts), weights, source.args).grads.items():
            grads[i] = layout.shown(i, grad.to(layout.leaves[i].dtype) / send(scale, grad.device))
    return layout.model.index.unflatten(grads)


def of_examples(
    options: Options,
    objectives: Mapping[LossKey, Objective],
    contents: Contents,
    args: Sequence[Any],
    chunk_size: int | None,
) -> Any:
    layout = contents.layout
    check_chunk_size(chunk_size)
    batch = Rows(args)
    _check_one_loss_a_leaf(options, layout)
    grads: list[Any] = [Zero()] * len(layout.leaves)
    source, weights = Computed(options, objectives, args, contents), contents.weights(low_precision=True)
    for loss in options.losses:
        scale, wanted = source.scale(contents, loss), layout.union(loss.parts)
        examples = Examples(objectives[loss.key], loss.key, contents, weights, wanted, scale, keeps_buffers=False)
        rows, has_loss = _gathered(examples.chunks(batch, chunk_size), batch.count, layout, scale)
        if has_loss and not rows:
            warn_of_no_gradient(loss)
        for i, grad in rows.items():
            grads[i] = grad
    return layout.model.index.unflatten(grads)


def _gathered(chunks: Iterable[Chunk], count: int, layout: Layout, scale: Tensor) -> tuple[dict[int, Tensor], bool]:
    """Unscaled, with zeros for the examples that didn't reach a leaf. And whether any example had a loss."""
    rows: dict[int, Tensor] = {}
    start, has_loss = 0, False
    for chunk in chunks:
        stop, has_loss = start + len(chunk.aux), has_loss or chunk.losses is not None
        while chunk.grads:
            i, grad = chunk.grads.popitem()
            grad = grad.to(layout.leaves[i].dtype) / send(scale, grad.device)
            if len(grad) == count:
                rows[i] = grad
                continue
            if i not in rows:
                rows[i] = grad.new_zeros((count, *grad.shape[1:]))
            rows[i][start:stop] = grad
        start = stop
    return rows, has_loss


def _check_one_loss_a_leaf(options: Options, layout: Layout) -> None:
    for i, parts in layout.parts_of.items():
        if len(keys := [loss.key for loss in options.losses if set(parts) & set(loss.parts)]) > 1:
            raise ValueError(
                f"{layout.paths[i]!r} is trained by the losses {listing(keys)}, so it has no single gradient. "
                "Make a step of each loss, and call its grad."
            )
