"""The sources of gradients on many ranks. Each gives what one process would on all the ranks' batches together."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._base.generators import fold_in
from .._base.tensors import is_readable, to_device_async, widest
from .._distributed.blocks import Blocks
from .._distributed.buffers import agreed
from .._distributed.exchange import Exchange
from .._distributed.remote import fetched
from .._grad.accumulation import Sum, mean_of, part_weights, summed
from .._grad.microbatches import Microbatches
from .._grad.objective import LossOutput
from .._state.packed import PackedState
from .._state.sharding import is_dtensor
from .config import LossSpec
from .sources import ExternalGrads, LossGrads, warn_of_no_gradient


class DistributedLossGrads(LossGrads):
    def __init__(self, own: LossGrads, exchange: Exchange, packed: PackedState) -> None:
        vars(self).update(vars(own))
        self.exchange, self.process_groups, self.scalar_device = exchange, exchange.process_groups, packed.scalar_device
        self.is_split = any(isinstance(arg, Microbatches) for arg in self.args)
        if weigh := self.config.batch_weight:
            if not self.args:
                raise TypeError("batch_weight weighs the step's first argument after the state, and there is none.")
            self.args = self.args if self.is_split else (Microbatches(self.args[:1]), *self.args[1:])
        self._weights = part_weights(self.args, weigh, self.scalar_device)

    @cached_property
    def _shares(self) -> tuple[list[Any], Any]:
        """The weight of each of this rank's parts, and that of all parts. Without `batch_weight`, ranks are equal."""
        if not self.config.batch_weight:
            return self._weights, sum(self._weights) * self.process_groups.size
        total = self.process_groups.sum(self._tensor(sum(self._weights)))
        return (self._weights, float(total)) if is_readable(total) else (list(map(self._tensor, self._weights)), total)

    def evaluate_at(
        self, packed: PackedState, loss: LossSpec, wrt: Sequence[int], weights: Sequence[Tensor], args: Sequence[Any]
    ) -> LossOutput:
        exchange, process_groups, (shares, total) = self.exchange, self.process_groups, self._shares
        blocks = Blocks(process_groups, packed.layout, exchange.blocks, weights) if exchange.blocks else None
        weights = exchange.for_loss(weights, blocks)

        def part(args: Sequence[Any], buffers: dict[str, Tensor], scale: Tensor, number: int) -> LossOutput:
            seed = fold_in(packed.seed, packed.calls, loss.key, number, process_groups.rank)
            with blocks.microbatch(number, scale) if blocks else nullcontext():
                own = self.objectives[loss.key].evaluate(packed, weights, buffers, args, wrt, scale, seed, sink=blocks)
                return replace(own, buffers={path: fetched(buffer) for path, buffer in own.buffers.items()})

        with self._in_company(blocks, flags=3 + len(wrt)):
            own = summed(part, self.args, packed.buffers, self.scale(packed, loss), shares, total)
        evaluation = self._joined(packed, own, wrt, blocks)
        if evaluation.loss is not None and not evaluation.grads:
            warn_of_no_gradient(loss)
        return (
            replace(evaluation, aux=evaluation.aux[0]) if self.config.batch_weight and not self.is_split else evaluation
        )

    @contextmanager
    def _in_company(self, blocks: Blocks | None, flags: int) -> Iterator[None]:
        """An error here is raised on every rank, unless others may be waiting in a collective of the loss's own."""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            if not self.process_groups.model:
                self.process_groups.give_up(error, flags, first=blocks.close if blocks else None)
            raise
        if blocks:
            blocks.close()

    def _joined(self, packed: PackedState, own: Sum, wrt: Sequence[int], blocks: Blocks | None) -> LossOutput:
        process_groups, (mine, counted, is_short) = self.process_groups, own
        have = mine.grads.keys() | (blocks.reached if blocks else set())
        shapes = {f"the buffer {path!r}": (tuple(buffer.shape), buffer.dtype) for path, buffer in mine.buffers.items()}
        flags = [mine.loss is not None, is_short, mine.buffers is not packed.buffers, *(i in have for i in wrt)]
        has_loss, any_short, any_ran, *reached = process_groups.agree(shapes, flags)
        if not has_loss:
            return mine
        grads = self.exchange.summed(mine.grads, [i for i, flag in zip(wrt, reached) if flag], blocks)
        loss, counted = process_groups.sum(
            torch.stack([self._tensor(0 if mine.loss is None else mine.loss), self._tensor(counted)])
        )
        is_double = any(group.dtype == torch.float64 for group in packed.flat_buffers)
        buffers = (
            agreed(process_groups, packed.buffers, mine.buffers, self.scalar_device) if any_ran else packed.buffers
        )
        evaluation = LossOutput(loss if is_double else loss.float(), mine.aux, grads, buffers)
        return mean_of(Sum(evaluation, float(counted) if is_readable(counted) else counted.float(), bool(any_short)))

    def _tensor(self, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return to_device_async(value, self.scalar_device).to(widest(self.scalar_device), copy=True)
        return torch.full((), value, dtype=widest(self.scalar_device), device=self.scalar_device)


class DistributedExternalGrads(ExternalGrads):
    """Plain gradients are each rank's own, and are averaged. DTensors are the gradient of the whole already."""

    def __init__(self, own: ExternalGrads, exchange: Exchange, packed: PackedState) -> None:
        vars(self).update(vars(own))
        self.exchange = exchange

    def evaluate(
        self, packed: PackedState, loss: LossSpec, wrt: Sequence[int], moved: Mapping[int, Tensor]
    ) -> LossOutput:
        process_groups, layout = self.exchange.process_groups, packed.layout
        given = {i: self.grads[i] for i in wrt if i in self.grads}
        spread = [i for i, grad in given.items() if is_dtensor(grad) and i in layout.shard_specs]
        plain = {
            i: grad.to(layout.leaves[i].dtype) / process_groups.size for i, grad in given.items() if i not in spread
        }
        facts = {"the gradients that are DTensors": [layout.paths[i] for i in spread]}
        reached = [i for i, flag in zip(wrt, process_groups.agree(facts, [i in plain for i in wrt])) if flag]
        grads = self.exchange.summed(plain, reached, None) | {
            i: layout.shard_specs[i].to_local(given[i]) for i in spread
        }
        return LossOutput(None, None, grads, packed.buffers)
