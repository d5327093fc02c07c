"""`jit=True` with `Microbatches`: one microbatch is compiled, and an eager step calls it for each."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from typing import Any

from torch import Tensor

from .._base.generators import TorchGenerators
from .._base.modes import is_tracing
from .._base.profiling import phase
from .._grad.engines import Sink
from .._grad.forward import LossOutput
from .._grad.microbatches import Microbatches
from .._grad.objective import SHARED, Objective
from .._grad.sources import LossGrads
from .._modules.mutable_value import Buffers
from .._optim_core.controls import Controls
from .._state.layout import LossKey
from .._state.packed import Commit, PackedState
from .._state.slots import HALF, WEIGHTS
from .._state.streams import Stream
from .step import seed_of_call
from .trace import TraceInputs
from .traces import Traces


class CompiledMicrobatches(LossGrads):
    """The gradients of one call. They take the random numbers that a trace of the whole step would."""

    def __init__(self, traces: Traces, args: Sequence[Any], packed: PackedState, controls: Controls) -> None:
        super().__init__(traces.objectives, args, controls.toggles)
        self.traces, self.controls, self.first = traces, controls, packed
        self._generators = TorchGenerators(packed.devices)
        self._rng_states: list[Tensor] | None = None
        """Where the last microbatch left the generators. None before the first draw."""
        self._rng_starts: dict[LossKey, list[Tensor] | None] = {}
        """Where each loss found them, for its second evaluation."""

    @staticmethod
    def serves(source: LossGrads) -> bool:
        """A shared pass's graph can't go from one compiled function to another, and `per_example` has its own loop."""
        if not any(map(isinstance, source.args, repeat(Microbatches))):
            return False
        return SHARED not in source.objectives and not any(each.per_example for each in source.objectives.values())

    def value_and_grad(
        self, packed: PackedState, key: LossKey, wrt: Sequence[int], moved: Mapping[int, Tensor]
    ) -> LossOutput:
        self._rng_states = self._rng_starts.setdefault(key, self._rng_states)
        self._weights_alone = _weights_alone(packed, moved)
        return super().value_and_grad(packed, key, wrt, moved)

    def _microbatch(
        self,
        packed: PackedState,
        key: LossKey,
        wrt: Sequence[int],
        weights: Sequence[Tensor],
        moved: Mapping[int, Tensor],
        sink: Sink | None,
        args: Sequence[Any],
        buffers: Buffers,
        scale: Tensor,
        number: int,
    ) -> LossOutput:
        inputs = TraceInputs(self._weights_alone.replace(buffers=buffers), (tuple(args), scale), donate=False)
        name: Hashable = key, tuple(wrt)
        found = None if self.traces.failure else self.traces.find(name, partial(self._evaluate, key, wrt), inputs)
        if found is None:
            return super()._microbatch(packed, key, wrt, weights, moved, sink, args, buffers, scale, number)
        with phase("compiled_step"):
            new, (loss, grads), aux = found[0].run(inputs, found[1], self._drawing_on)
        return LossOutput(loss, aux, grads, new.buffers)

    def _evaluate(
        self,
        key: LossKey,
        wrt: Sequence[int],
        packed: PackedState,
        arguments: Any,
        objectives: Mapping[LossKey, Objective],
        commit: Commit,
    ) -> tuple[PackedState, Any, Any]:
        (args, scale), objective, kept = arguments, objectives[key], None if is_tracing() else self._kept
        weights, stream = objective.weights(packed), Stream.of(packed, key, 0)
        out = objective.evaluate(packed, weights, packed.buffers, args, wrt, scale, stream, kept=kept)
        return packed.replace(buffers=out.buffers), (out.loss, out.grads), out.aux

    @contextmanager
    def _drawing_on(self) -> Iterator[None]:
        generators = self._generators
        outside = generators.reseed(seed_of_call(self.first, self.objectives, self.controls))
        try:
            if self._rng_states:
                generators.set_state(self._rng_states)
            yield
            self._rng_states = generators.get_state()
        finally:
            generators.set_state(outside)


def _weights_alone(packed: PackedState, moved: Mapping[int, Tensor]) -> PackedState:
    """What a loss reads of a state, with the weights in `moved` substituted."""
    keys = (WEIGHTS,) if moved else (WEIGHTS, HALF)
    flat_buffers = {
        group: {key: by_key[key].packed() for key in keys if key in by_key}
        for group, by_key in (packed.with_masters(moved) if moved else packed).flat_buffers.items()
    }
    unread = ("scalars", "unpacked_slots", "counts", "buffer_averages", "scales", "rounding_seeds")
    return packed.replace(flat_buffers=flat_buffers, **{field: {} for field in unread})
