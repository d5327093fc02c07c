"""A loss and its gradients for each row of a batch by itself: under vmap, or where that can't run it, in a loop."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._base.containers import map_tensors
from .._base.errors import first_line, listing
from .._base.tensors import alias
from .._state.layout import LossKey
from .._state.packed import PackedState
from .._state.streams import Stream
from .errors import UnsupportedLossError
from .forward import LossOutput
from .objective import Objective
from .rows import ExampleBatch, batched_fields, slice_batch, with_batched_fields
from .snapshot import snapshot

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@dataclass(frozen=True)
class Chunk:
    """Consecutive examples. Each tensor has a row for each of them."""

    aux: list[Any]
    losses: Tensor | None
    """None if the loss sat out for them."""
    grads: dict[int, Tensor]
    """Of the leaves that were reached, multiplied by the scale."""


@dataclass(frozen=True)
class Examples:
    """One loss at one set of weights. With `keeps_buffers`, a forward pass that changes a buffer is refused."""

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
        for batch, numbers in rows.chunks(size):
            yield from self._chunk(batch, len(numbers), rows.shared, numbers.start)

    def _chunk(self, batch: Any, rows: int, shared: Sequence[Any], first: int) -> Iterator[Chunk]:
        objective, reason = self.objective, None
        is_tensors = all(isinstance(column, Tensor) for _, column in batched_fields(batch))
        if rows > 1 and is_tensors and objective.is_mappable:
            restore = snapshot(shared)
            try:
                mapped = [self._mapped(batch, rows, shared, first)]
            except Exception as error:
                is_final = isinstance(error, UnsupportedLossError | Warning | MemoryError | torch.OutOfMemoryError)
                if is_final or objective.autodiff == "func":
                    raise
                reason = first_line(error)
                restore()
            else:
                yield mapped.pop()  # so that the caller can free it
                return
        for row in range(rows):
            one = self._evaluate((slice_batch(batch, row, row + 1), *shared), first + row)
            objective.unmappable = objective.unmappable or reason
            yield Chunk(
                [one.aux], None if one.loss is None else one.loss[None], {i: g[None] for i, g in one.grads.items()}
            )

    def _mapped(self, batch: Any, rows: int, shared: Sequence[Any], first: int) -> Chunk:
        shape: Any = None  # of aux, whose tensors alone can leave vmap

        def one(*row: Tensor) -> tuple[list[Tensor], dict[int, Tensor], list[Tensor]]:
            nonlocal shape
            evaluation = self._evaluate(
                (with_batched_fields(batch, [value[None] for value in row]), *shared), first, is_mapped=True
            )
            shape = evaluation.aux
            return [] if evaluation.loss is None else [evaluation.loss], evaluation.grads, _tensors_in(shape)

        tensors = [alias(column) for _, column in batched_fields(batch)]
        # vmap has no rule for the CPU's fused attention, and would warn and loop.
        with sdpa_kernel(SDPBackend.MATH) if self.packed.scalar_device.type == "cpu" else nullcontext():
            losses, grads, found = torch.func.vmap(one, randomness="different")(*tensors)
        by_row = zip(*(alias(tensor).unbind() for tensor in found))
        aux = [_filled(shape, iter(row)) for row in by_row] if found else [shape] * rows
        return Chunk(aux, alias(losses[0]) if losses else None, grads)

    def _evaluate(self, args: Sequence[Any], first: int, is_mapped: bool = False) -> LossOutput:
        stream = Stream.of(self.packed, self.key, "example", first)
        arguments = self.packed, self.weights, self.packed.buffers, args, self.wrt, self.scale, stream
        return self.objective.evaluate(*arguments, keeps_buffers=self.keeps_buffers, can_retry=is_mapped)


def _tensors_in(aux: Any) -> list[Tensor]:
    found = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, aux, objects=True)
    return found


def _filled(shape: Any, tensors: Iterator[Tensor]) -> Any:
    return map_tensors(lambda _: next(tensors), shape, objects=True)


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
