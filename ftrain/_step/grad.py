"""Computes gradients without an update: for a whole batch, as a step would, or per example."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .._base.errors import listing
from .._base.tensors import to_device_async
from .._base.zero import Zero
from .._grad.examples import Chunk, Examples
from .._grad.rows import ExampleBatch, check_chunk_size
from .._grad.sources import LossGrads, warn_of_no_gradient
from .._state.layout import Layout
from .._state.packed import PackedState
from .config import StepConfig


def of_batch(config: StepConfig, packed: PackedState, source: LossGrads) -> Any:
    layout, weights = packed.layout, packed.weights(low_precision=True)
    _check_one_loss_per_leaf(config, layout)
    grads: list[Any] = [Zero()] * len(layout.leaves)
    for loss in config.losses:
        scale = source.scale(packed, loss.key)
        for i, grad in source.evaluate_at(
            packed, loss.key, layout.union(loss.partitions), weights, source.args
        ).grads.items():
            grads[i] = layout.as_dtensor(i, grad.to(layout.leaves[i].dtype) / to_device_async(scale, grad.device))
    return layout.model.index.unflatten(grads)


def of_examples(config: StepConfig, packed: PackedState, source: LossGrads, chunk_size: int | None) -> Any:
    layout = packed.layout
    check_chunk_size(chunk_size)
    batch = ExampleBatch(source.args)
    _check_one_loss_per_leaf(config, layout)
    grads: list[Any] = [Zero()] * len(layout.leaves)
    weights = packed.weights(low_precision=True)
    for loss in config.losses:
        scale, wrt = source.scale(packed, loss.key), layout.union(loss.partitions)
        examples = Examples(source.objectives[loss.key], loss.key, packed, weights, wrt, scale, keeps_buffers=False)
        rows, has_loss = _concatenate_chunks(examples.chunks(batch, chunk_size), batch.count, layout, scale)
        if has_loss and not rows:
            warn_of_no_gradient(loss)
        for i, grad in rows.items():
            grads[i] = grad
    return layout.model.index.unflatten(grads)


def _concatenate_chunks(
    chunks: Iterable[Chunk], count: int, layout: Layout, scale: Tensor
) -> tuple[dict[int, Tensor], bool]:
    """Concatenate the chunks into unscaled per-example gradients, by leaf id. Also return whether any had a loss.

    An example whose loss doesn't depend on a leaf gets zeros.
    """
    rows: dict[int, Tensor] = {}
    start, has_loss = 0, False
    for chunk in chunks:
        stop, has_loss = start + len(chunk.aux), has_loss or chunk.losses is not None
        while chunk.grads:
            i, grad = chunk.grads.popitem()
            grad = grad.to(layout.leaves[i].dtype) / to_device_async(scale, grad.device)
            if len(grad) == count:
                rows[i] = grad
                continue
            if i not in rows:
                rows[i] = grad.new_zeros((count, *grad.shape[1:]))
            rows[i][start:stop] = grad
        start = stop
    return rows, has_loss


def _check_one_loss_per_leaf(config: StepConfig, layout: Layout) -> None:
    for i, partitions in layout.partitions_of.items():
        if len(keys := [loss.key for loss in config.losses if set(partitions) & set(loss.partitions)]) > 1:
            raise ValueError(
                f"{layout.paths[i]!r} is trained by the losses {listing(keys)}, so it has no single gradient. "
                "Make a step of each loss, and call its grad."
            )
