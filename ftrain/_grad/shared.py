"""`shared=`: a forward pass that runs once for all the losses of a step, or again to the same values."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .._base import internals
from .._base.containers import map_tensors, tensors_in
from .._base.graph import leaves_beneath, nodes_beneath
from .._base.tensors import HALF_DTYPES, is_readable
from .._modules.mutable_value import Buffers
from .._state.flat_buffer import FlatBuffer
from .._state.layout import LossKey
from .._state.packed import PackedState
from .._state.slots import HALF, WEIGHTS
from .._state.streams import Stream
from .._update.buffers import choose_buffers
from .accumulation import EvaluateMicrobatch
from .errors import UnsupportedLossError
from .forward import LossOutput
from .kept_tensors import KeptTensors
from .objective import SHARED, Objective, Running
from .shared_input import SharedGraph, SharedInput

_MOST_KEPT = 1 << 26
"""In bytes. Beyond this, microbatches' results are recomputed, since splitting a batch is meant to save memory."""


@dataclass
class _Record:
    """What is kept of one microbatch's shared pass."""

    buffers: Buffers
    """Those that the pass began with."""
    generators: Mapping[torch.Generator, Tensor]
    """The user's own that it drew from, each with its state before that."""
    tracked: Collection[int]
    reached: set[int]
    graph: SharedGraph | None
    detached: Any
    writes: list[tuple[Tensor, int]] | None
    """Each tensor of `detached` with its count of writes. None if the result has been dropped."""

    @property
    def has_result(self) -> bool:
        """A loss that is differentiated through the result gets the very tensors, and may have written to them."""
        return self.writes is not None and all(internals.writes(tensor) == count for tensor, count in self.writes)


class SharedResults:
    """For one call of a step. `labels` tell this rank's random streams from the others'."""

    def __init__(
        self,
        objectives: Mapping[LossKey, Objective],
        running: Running,
        kept: KeptTensors | None,
        labels: tuple[int, ...],
        is_split: bool,
    ) -> None:
        self.objectives, self.running, self.kept, self.labels = objectives, running, kept, labels
        self.is_split, self.has_started = is_split, False
        self._remaining = dict(running.wrt)
        self._records: dict[int, _Record] = {}
        self._pinned: list[FlatBuffer] = []
        """The donated weights that are marked copy-on-write, since a later loss may need them."""
        self._applied: Tensor | None = None
        """Whether any loss so far has applied, so that the state has the shared pass's buffers."""

    def start(
        self,
        packed: PackedState,
        weights: Sequence[Tensor],
        for_each_microbatch: Callable[[EvaluateMicrobatch, Buffers], LossOutput],
    ) -> None:
        """Run the pass on every microbatch, at the state that the step began with."""
        self.has_started, self._packed, self._weights = True, packed, list(weights)
        self._tracked = {i for key in self._remaining for i in self._tracked_by(key)}
        kept_bytes = 0

        def first_pass(args: Sequence[Any], buffers: Buffers, scale: Tensor, number: int) -> LossOutput:
            nonlocal kept_bytes
            record, moved = self._run(packed, self._weights, buffers, args, number)
            self._records[number] = record
            if self.is_split:
                kept_bytes += sum(tensor.numel() * tensor.itemsize for tensor, _ in record.writes or ())
                record.graph = None
                if kept_bytes > _MOST_KEPT:
                    record.detached = record.writes = None
            return LossOutput(scale.new_zeros(()), None, {}, moved)

        self._buffers = for_each_microbatch(first_pass, packed.buffers).buffers
        for by_key in packed.flat_buffers.values() if self.running.overwrites else ():
            self._pinned += [each for key, each in by_key.items() if key in (WEIGHTS, HALF) and not each.shared]
        for flat_buffer in self._pinned:
            flat_buffer.shared = True

    def begin_loss(self, packed: PackedState) -> Buffers:
        """Return the buffers that the next loss begins with. The last loss's update may overwrite the first weights."""
        while len(self._remaining) == 1 and self._pinned:
            self._pinned.pop().shared = False
        if self._applied is None:
            return self._buffers
        return choose_buffers(self._applied, self._buffers, packed.buffers)

    def input_for(
        self,
        key: LossKey,
        packed: PackedState,
        weights: Sequence[Tensor],
        moved: Mapping[int, Tensor],
        args: Sequence[Any],
        number: int,
        tracked: Sequence[int],
    ) -> SharedInput:
        """For a loss at `weights`, which makes the leaves in `tracked` require grad.

        `moved` has the masters that SAM or a line search has put in place of the state's.
        """
        record, moved = self._record(moved, args, number, tracked)
        is_recast = self.objectives[key].policy.compute != self.objectives[SHARED].policy.compute
        later = (i for other in self._remaining if other != key for i in self._tracked_by(other))
        graph, is_needed_later = record.graph, not (self.is_split or moved or record.reached.isdisjoint(later))
        if not is_needed_later:
            record.graph = None

        def convert(tensor: Tensor) -> Tensor:
            return tensor.float() if is_recast and tensor.dtype in HALF_DTYPES else tensor

        if graph is None or record.reached.isdisjoint(tracked):
            return SharedInput(map_tensors(lambda t: convert(t.clone()), record.detached, objects=True), record.reached)
        argument, casts = graph.result, {}
        if is_recast:
            with torch.enable_grad():
                copies = {id(tensor): convert(tensor) for tensor in graph.tensors}
            argument = map_tensors(lambda tensor: copies[id(tensor)], graph.result, objects=True)
            casts = {id(copies[id(t)]): t for t in _intermediates(graph.tensors) if copies[id(t)] is not t}
        same = self._unchanged_leaves(packed) | moved.keys()
        leaves = {i: graph.leaves[i] for i in tracked if i in record.reached}
        reused = {i: leaf for i, leaf in leaves.items() if i in same and leaf.dtype == weights[i].dtype}
        twins = {i: leaf for i, leaf in leaves.items() if i not in reused}
        return SharedInput(argument, record.reached, graph, reused, twins, is_needed_later, casts)

    def end_loss(self, key: LossKey, applied: Tensor) -> None:
        """After a loss's last evaluation, and before its update is written."""
        if self._remaining.pop(key, None) is not None and self.has_started:
            self._applied = applied if self._applied is None else self._applied | applied
        if self.has_started and not self._remaining:
            self._records, self.has_started = {}, False
            del self._packed, self._weights

    def _record(
        self, moved: Mapping[int, Tensor], args: Sequence[Any], number: int, tracked: Sequence[int]
    ) -> tuple[_Record, Mapping[int, Tensor]]:
        """The microbatch's record, recomputed if it lacks what a loss needs, and the `moved` masters that it saw."""
        record = self._records[number]
        self._tracked.update(tracked)
        if not record.reached.isdisjoint(moved):
            weights = [moved[i].to(w.dtype) if i in moved else w for i, w in enumerate(self._weights)]
            return self._run_again(record, self._packed.with_masters(moved), weights, args, number), moved
        has_graph = record.graph is not None or record.reached.isdisjoint(tracked)
        if not (record.has_result and has_graph and all(map(record.tracked.__contains__, tracked))):
            first, record = record, self._run_again(record, self._packed, self._weights, args, number)
            _check_same_values(first, record)
            if not self.is_split:
                self._records[number] = record
        return record, {}

    def _run_again(
        self, first: _Record, packed: PackedState, weights: Sequence[Tensor], args: Sequence[Any], number: int
    ) -> _Record:
        with ExitStack() as stack:
            for generator, state in first.generators.items():
                stack.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            return self._run(packed, weights, first.buffers, args, number)[0]

    def _run(
        self, packed: PackedState, weights: Sequence[Tensor], buffers: Buffers, args: Sequence[Any], number: int
    ) -> tuple[_Record, Buffers]:
        objective, tracked = self.objectives[SHARED], sorted(self._tracked)
        stream, scale = Stream.of(packed, SHARED, number, *self.labels), next(iter(packed.scales.values())).scale
        output = objective.evaluate(packed, weights, buffers, args, tracked, scale, stream, kept=self.kept)
        graph: SharedGraph = output.aux
        found, custom_nodes = leaves_beneath(*graph.tensors)
        plan = objective.plan(packed)
        plan.needs_guard, plan.has_custom_backward = True, bool(custom_nodes)
        if not custom_nodes <= {internals.COMPILED_NODE}:  # a reentrant checkpoint hides the leaves that it uses
            found = {id(leaf): leaf for leaf in graph.leaves.values()}
        reached = {i for i, leaf in graph.leaves.items() if id(leaf) in found}
        detached = map_tensors(Tensor.detach, graph.result, objects=True)
        writes = [(tensor, internals.writes(tensor)) for tensor in tensors_in(detached, objects=True)]
        return _Record(
            buffers, graph.guard.generators or {}, set(tracked), reached, graph, detached, writes
        ), output.buffers

    def _tracked_by(self, key: LossKey) -> Sequence[int]:
        return self.objectives[key].plan(self._packed).tracked(self.running.wrt[key])

    def _unchanged_leaves(self, packed: PackedState) -> set[int]:
        first = self._packed.flat_buffers
        groups = [group for group, by_key in packed.flat_buffers.items() if by_key[WEIGHTS] is first[group][WEIGHTS]]
        return {i for group in groups for i in group.leaf_ids}


def _intermediates(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Those from which another was computed."""
    nodes = [tensor.grad_fn for tensor in tensors if tensor.grad_fn] if len(tensors) > 1 else []
    beneath = set(nodes_beneath(child for node in nodes for child, _ in node.next_functions))
    return [tensor for tensor in tensors if tensor.requires_grad and get_gradient_edge(tensor).node in beneath]


def _check_same_values(first: _Record, second: _Record) -> None:
    """Where the host can read them without waiting."""
    pairs = zip(first.writes or (), second.writes or ()) if first.has_result else ()
    for (a, _), (b, _) in pairs:
        can_compare = is_readable(a) and a.layout == torch.strided and not a.is_nested
        if can_compare and (a.shape != b.shape or not torch.allclose(a, b, 1e-2, 1e-4, equal_nan=True)):
            raise UnsupportedLossError(
                "The shared function had to run again, as it does over Microbatches, and gave other values. It may "
                "draw from a NumPy generator or an iterator of its own, or keep state outside the modules. Pass such "
                "values to the step, or draw from a global generator, which the step seeds."
            )
