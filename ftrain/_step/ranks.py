"""The sources of gradients on many ranks. Each gives what one process would on all the ranks' batches together."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._autodiff.accumulation import Sum, mean_of, part_weights, summed
from .._autodiff.objective import Evaluation
from .._autodiff.rng import derive_seed
from .._distributed.blocks import Blocks
from .._distributed.buffers import agreed
from .._distributed.exchange import Exchange
from .._distributed.remote import fetched
from .._microbatches import Microbatches
from .._state.contents import Contents
from .._state.place import is_dtensor
from .._tensors import is_readable, send, widest
from .options import Loss
from .sources import Computed, Given, warn_of_no_gradient


class ComputedOnRanks(Computed):
    def __init__(self, own: Computed, exchange: Exchange, contents: Contents) -> None:
        vars(self).update(vars(own))
        self.exchange, self.team, self.home = exchange, exchange.team, contents.home
        self.is_split = any(isinstance(arg, Microbatches) for arg in self.args)
        if weigh := self.options.batch_weight:
            if not self.args:
                raise TypeError("batch_weight weighs the step's first argument after the state, and there is none.")
            self.args = self.args if self.is_split else (Microbatches(self.args[:1]), *self.args[1:])
        self._weights = part_weights(self.args, weigh, self.home)

    @cached_property
    def _shares(self) -> tuple[list[Any], Any]:
        """The weight of each of this rank's parts, and that of all parts. Without `batch_weight`, ranks are equal."""
        if not self.options.batch_weight:
            return self._weights, sum(self._weights) * self.team.size
        total = self.team.sum(self._tensor(sum(self._weights)))
        return (self._weights, float(total)) if is_readable(total) else (list(map(self._tensor, self._weights)), total)

    def evaluate_at(
        self, contents: Contents, loss: Loss, wanted: Sequence[int], weights: Sequence[Tensor], args: Sequence[Any]
    ) -> Evaluation:
        exchange, team, (shares, total) = self.exchange, self.team, self._shares
        blocks = Blocks(team, contents.layout, exchange.blocks, weights) if exchange.blocks else None
        weights = exchange.for_loss(weights, blocks)

        def part(args: Sequence[Any], buffers: dict[str, Tensor], scale: Tensor, number: int) -> Evaluation:
            seed = derive_seed(contents.seed, contents.calls, loss.key, number, team.rank)
            with blocks.microbatch(number, scale) if blocks else nullcontext():
                own = self.objectives[loss.key].evaluate(
                    contents, weights, buffers, args, wanted, scale, seed, sink=blocks
                )
                return replace(own, buffers={path: fetched(buffer) for path, buffer in own.buffers.items()})

        with self._in_company(blocks, flags=3 + len(wanted)):
            own = summed(part, self.args, contents.buffers, self.scale(contents, loss), shares, total)
        evaluation = self._joined(contents, own, wanted, blocks)
        if evaluation.loss is not None and not evaluation.grads:
            warn_of_no_gradient(loss)
        return (
            replace(evaluation, aux=evaluation.aux[0])
            if self.options.batch_weight and not self.is_split
            else evaluation
        )

    @contextmanager
    def _in_company(self, blocks: Blocks | None, flags: int) -> Iterator[None]:
        """An error here is raised on every rank, unless others may be waiting in a collective of the loss's own."""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            if not self.team.model:
                self.team.give_up(error, flags, first=blocks.close if blocks else None)
            raise
        if blocks:
            blocks.close()

    def _joined(self, contents: Contents, own: Sum, wanted: Sequence[int], blocks: Blocks | None) -> Evaluation:
        team, (mine, counted, is_short) = self.team, own
        have = mine.grads.keys() | (blocks.reached if blocks else set())
        shapes = {f"the buffer {path!r}": (tuple(buffer.shape), buffer.dtype) for path, buffer in mine.buffers.items()}
        flags = [mine.loss is not None, is_short, mine.buffers is not contents.buffers, *(i in have for i in wanted)]
        has_loss, any_short, any_ran, *reached = team.agree(shapes, flags)
        if not has_loss:
            return mine
        grads = self.exchange.summed(mine.grads, [i for i, flag in zip(wanted, reached) if flag], blocks)
        loss, counted = team.sum(
            torch.stack([self._tensor(0 if mine.loss is None else mine.loss), self._tensor(counted)])
        )
        is_double = any(group.dtype == torch.float64 for group in contents.columns)
        buffers = agreed(team, contents.buffers, mine.buffers, self.home) if any_ran else contents.buffers
        evaluation = Evaluation(loss if is_double else loss.float(), mine.aux, grads, buffers)
        return mean_of(Sum(evaluation, float(counted) if is_readable(counted) else counted.float(), bool(any_short)))

    def _tensor(self, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return send(value, self.home).to(widest(self.home), copy=True)
        return torch.full((), value, dtype=widest(self.home), device=self.home)


class GivenOnRanks(Given):
    """Plain gradients are each rank's own, and are averaged. DTensors are the gradient of the whole already."""

    def __init__(self, own: Given, exchange: Exchange, contents: Contents) -> None:
        vars(self).update(vars(own))
        self.exchange = exchange

    def evaluate(
        self, contents: Contents, loss: Loss, wanted: Sequence[int], moved: Mapping[int, Tensor]
    ) -> Evaluation:
        team, layout = self.exchange.team, contents.layout
        given = {i: self.grads[i] for i in wanted if i in self.grads}
        spread = [i for i, grad in given.items() if is_dtensor(grad) and i in layout.places]
        plain = {i: grad.to(layout.leaves[i].dtype) / team.size for i, grad in given.items() if i not in spread}
        facts = {"the gradients that are DTensors": [layout.paths[i] for i in spread]}
        reached = [i for i, flag in zip(wanted, team.agree(facts, [i in plain for i in wanted])) if flag]
        grads = self.exchange.summed(plain, reached, None) | {i: layout.places[i].piece(given[i]) for i in spread}
        return Evaluation(None, None, grads, contents.buffers)
