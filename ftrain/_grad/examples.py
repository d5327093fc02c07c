"""Computes per-example losses and gradients: under vmap, or in a loop if vmap can't run the loss."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._base.containers import map_tensors, tensors_in
from .._base.errors import first_line, listing
from .._base.tensors import alias
from .._state.layout import LossKey
from .._state.packed import PackedState
from .._state.streams import Stream
from .batched_fields import batched_fields, slice_batch, with_batched_fields
from .errors import NEVER_RETRIED, UnsupportedLossError
from .forward import LossOutput
from .objective import Objective
from .rows import ExampleBatch
from .snapshot import snapshot

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@dataclass(frozen=True)
class Chunk:
    """The results for consecutive examples. Each tensor has one row per example."""

    aux: list[Any]
    losses: Tensor | None
    """None if the loss function returned None for these examples."""
    grads: dict[int, Tensor]
    """Gradients by leaf id, multiplied by the loss scale. Leaves that the loss doesn't depend on are absent."""


@dataclass(frozen=True)
class Examples:
    """Evaluates one loss per example. With `keeps_buffers`, a forward pass that changes a buffer raises an error."""

    objective: Objective
    key: LossKey
    packed: PackedState
    weights: Sequence[Tensor]
    wrt: Sequence[int]
    scale: Tensor
    keeps_buffers: bool

    def chunks(self, rows: ExampleBatch, size: int | None) -> Iterator[Chunk]:
        """Evaluate the examples, at most `size` at a time."""
        _refuse_batch_norm(self.packed)
        for batch, indices in rows.chunks(size):
            yield from self._chunk(batch, len(indices), rows.shared, indices.start)

    def _chunk(self, batch: Any, rows: int, shared: Sequence[Any], first: int) -> Iterator[Chunk]:
        objective, reason = self.objective, None
        is_tensors = all(isinstance(field, Tensor) for _, field in batched_fields(batch))
        if rows > 1 and is_tensors and objective.is_mappable:
            restore = snapshot(shared)
            try:
                mapped = [self._mapped(batch, rows, shared, first)]
            except Exception as error:
                if isinstance(error, NEVER_RETRIED) or objective.autodiff == "func":
                    raise
                reason = first_line(error)
                restore()
            else:
                yield mapped.pop()  # so that the caller can free it
                return
        for row in range(rows):
            output = self._evaluate((slice_batch(batch, row, row + 1), *shared), first + row)
            objective.unmappable = objective.unmappable or reason
            yield Chunk(
                [output.aux],
                None if output.loss is None else output.loss[None],
                {i: g[None] for i, g in output.grads.items()},
            )

    def _mapped(self, batch: Any, rows: int, shared: Sequence[Any], first: int) -> Chunk:
        aux_template: Any = None  # vmap can return only tensors, so aux's structure is kept here

        def evaluate_row(*row: Tensor) -> tuple[list[Tensor], dict[int, Tensor], list[Tensor]]:
            nonlocal aux_template
            evaluation = self._evaluate(
                (with_batched_fields(batch, [value[None] for value in row]), *shared), first, is_mapped=True
            )
            aux_template = evaluation.aux
            loss = [] if evaluation.loss is None else [evaluation.loss]
            return loss, evaluation.grads, tensors_in(aux_template, objects=True)

        tensors = [alias(field) for _, field in batched_fields(batch)]
        # vmap has no rule for the CPU's fused attention, and would warn and loop.
        with sdpa_kernel(SDPBackend.MATH) if self.packed.scalar_device.type == "cpu" else nullcontext():
            losses, grads, aux_tensors = torch.func.vmap(evaluate_row, randomness="different")(*tensors)
        by_row = zip(*(alias(tensor).unbind() for tensor in aux_tensors))
        aux = [_with_tensors(aux_template, iter(row)) for row in by_row] if aux_tensors else [aux_template] * rows
        return Chunk(aux, alias(losses[0]) if losses else None, grads)

    def _evaluate(self, args: Sequence[Any], first: int, is_mapped: bool = False) -> LossOutput:
        stream = Stream.of(self.packed, self.key, "example", first)
        arguments = self.packed, self.weights, self.packed.buffers, args, self.wrt, self.scale, stream
        return self.objective.evaluate(*arguments, keeps_buffers=self.keeps_buffers, can_retry=is_mapped)


def _with_tensors(template: Any, tensors: Iterator[Tensor]) -> Any:
    return map_tensors(lambda _: next(tensors), template, objects=True)


def _refuse_batch_norm(packed: PackedState) -> None:
    mixing = [
        site.path
        for site in packed.layout.model.sites
        if isinstance(site.module, _BATCH_NORMS) and (site.training or not site.module.track_running_stats)
    ]
    if mixing:
        raise UnsupportedLossError(
            f"{listing(mixing)}: BatchNorm mixes the examples of a batch, so none has a gradient of its own. Use "
            "GroupNorm or LayerNorm, or fix its running statistics with .eval() before init."
        )
