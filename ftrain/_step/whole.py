"""`jit=True`: the whole step compiled, with a trace for each kind of call."""

import copy
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

from torch import Tensor

from .. import tree
from .._base.errors import first_line, listing, warn
from .._base.generators import fold_in
from .._base.tensors import constant, to_device_async, widest
from .._grad.objective import Objective
from .._jit.graph import unwrapping
from .._jit.guards import Guards
from .._jit.randomness import Draws
from .._jit.reads import Reads
from .._jit.signature import of_tensor
from .._jit.trace import Inputs, Trace
from .._state.layout import Layout, LossKey
from .._state.packed import PackedState
from .._update.traced import TracedUpdate
from .config import StepConfig
from .info import Info
from .run import Controls, Write, play_losses
from .sources import LossGrads

MANY = 8
"""From this many traces on, something is probably changing at every step."""
KEPT = 64


@dataclass
class _Entry:
    trace: Trace
    guards: Guards
    sources: list[str | Tensor]
    """For each tensor that the trace reads from outside, the place where it is found, or if there is none, itself."""
    has_hidden: bool
    """Whether one of the user's has no place. Any other object that is replaced may then have been its holder."""

    def outside(self) -> list[Tensor] | None:
        """Those tensors as they are now, or None if the trace is stale."""
        if not self.guards.is_current():
            if (now := self.guards.again()).guarded_values != self.guards.guarded_values:
                return None
            if self.has_hidden and set(self.guards.successors(now)).difference(self.sources):
                return None
            self.guards = now
        found = [self.guards.tensors[source] if isinstance(source, str) else source for source in self.sources]
        return found if list(map(of_tensor, found)) == self.trace.outside_key else None


class CompiledStep:
    def __init__(self, config: StepConfig, objectives: Mapping[LossKey, Objective]) -> None:
        self.config, self.objectives = config, objectives
        self.traces, self.failure = 0, ""
        self._entries: weakref.WeakKeyDictionary[Layout, dict[Hashable, list[_Entry]]] = weakref.WeakKeyDictionary()

    def __str__(self) -> str:
        if self.failure:
            return f"not compiled ({self.failure})"
        return f"compiled, in {self.traces} trace{'s' * (self.traces > 1)}" if self.traces else "compiled when called"

    def play(
        self, packed: PackedState, args: Sequence[Any], controls: Controls, write: Write
    ) -> dict[LossKey, Info] | None:
        """Take the step, compiling it first if need be. None, with nothing written, if there is no compiler."""
        if self.failure:
            return None
        inputs = Inputs(packed, (args, *_as_tensors(controls, packed)), self.config.donate)
        entries = self._entries.setdefault(packed.layout, {}).setdefault(inputs.key, [])
        for entry in entries:
            if (outside := entry.outside()) is not None:
                break
        else:
            self._count(entries)
            if (made := self._make(inputs, controls)) is None:
                return None
            entry, outside = made, made.outside()
            entries[:] = [entry, *entries[:KEPT]]

        infos: dict[LossKey, Info] = {}

        def seed() -> int:
            first = next((loss.key for loss in self.config.losses if controls.toggles.keys() & loss.partitions), None)
            return fold_in(packed.seed, packed.calls, first, 0)

        def update() -> PackedState:
            assert outside is not None
            new, report, aux = entry.trace.run(inputs, outside, seed)
            infos.update({key: Info(*[*fields, aux.get(key)]) for key, fields in report.items()})
            return new

        write(update)
        return infos

    def _make(self, inputs: Inputs, controls: Controls) -> _Entry | None:
        """An eager rehearsal comes first. It raises all that the eager step would, and shows what the loss reads."""
        config, reads = self.config, Reads()
        draws = Draws(same_weights=not any(partition.sam for partition in config.resolved.partitions))

        def play(packed: PackedState, arguments: Any, objectives: Any, write: Any) -> tuple[PackedState, Any, Any]:
            args, toggles, overrides = arguments
            active = {name: name in toggles and (toggles[name] is None or toggles[name]) for name in packed.counts}
            source = LossGrads(config, objectives, args, packed, active)
            own = Controls(toggles, overrides, controls.leaf_factors)
            new, infos = play_losses(config, packed, source, own, TracedUpdate, write)
            report = {key: tuple(vars(info).values())[:-1] for key, info in infos.items()}
            return new, report, {key: info.aux for key, info in infos.items() if info.aux is not None}

        with reads.recording():
            play(inputs.packed, inputs.arguments, self.objectives, lambda update: inputs.packed)
        before = self._guards(inputs, reads)
        watched = {key: copy.copy(objective) for key, objective in self.objectives.items()}
        for objective in watched.values():
            own = draws.watching(objective.loss_fn)
            objective.loss_fn = unwrapping(own) if objective.autodiff == "auto" else own
        try:
            traced = partial(play, objectives=watched, write=lambda update: update())
            trace = Trace(traced, inputs, draws, config.donate)
        finally:
            after = before.again()
            if replaced := before.replaced(after):  # by stand-ins, which have no values
                before.restore()
        carried = [at for at in replaced if any(before.tensors.get(at) is tensor for tensor in trace.outside)]
        guards = before.again(
            _side_effects(before.changes(after) + [at for at in replaced if at in before.tensors], carried)
        )
        places = {id(tensor): place for place, tensor in guards.tensors.items()}
        tables = {id(table) for group in inputs.packed.flat_buffers for table in group.row_leaves}
        has_hidden = any(id(tensor) not in places and id(tensor) not in tables for tensor in trace.outside)
        entry = _Entry(trace, guards, [places.get(id(tensor), tensor) for tensor in trace.outside], has_hidden)
        try:
            trace.compile(inputs)
        except Exception as error:
            self.failure = first_line(error)
            warn(
                f"The step could not be compiled ({self.failure}). It runs eagerly instead. Compiling needs a C++ "
                'compiler (on a GPU, Triton). jit="auto" silences this.'
            )
            return None
        return entry

    def _guards(self, inputs: Inputs, reads: Reads) -> Guards:
        config, model = self.config, inputs.packed.layout.model
        roots: dict[str, Any] = {path or "model": own for path, own in zip(model.entry_paths, model.entries)}
        roots |= {"loss_fn" + ("" if own.key is None else f"[{own.key!r}]"): own.function for own in config.losses}
        roots |= {"batch_weight": config.batch_weight, "arguments": inputs.signature.objects}
        stages = [
            *config.resolved.clips,
            *(stage for partition in config.resolved.partitions for stage in partition.stages),
        ]
        values = [declared.value for stage in stages for declared in stage._hyperparameters.values()]
        roots |= {"rules": list(map(type, stages)), "hyperparameters": values}
        found = Guards(roots, reads, {id(site.module) for site in model.sites})
        if streams := found.streams + [f"the generator made at {line}" for line in reads.generators[:1]]:
            raise RuntimeError(
                f"The loss takes values from {listing(streams)}, and with jit=True those of one call would serve "
                'every step. Pass them to the step as tensors, or use jit="auto".'
            )
        return found

    def _count(self, stale: list[_Entry]) -> None:
        self.traces += 1
        if self.traces >= MANY and self.traces.bit_count() == 1:
            old = stale[0].guards if stale else None
            cause = "the shapes or the Python values of its arguments"
            if old:
                now = old.again()
                cause = listing(old.changes(now) or old.successors(now))
            warn(
                f"jit=True is compiling this step for the {self.traces}th time, now because {cause} changed. Pad "
                'batches to a few shapes, pass changing numbers as tensors, or use jit="auto".'
            )


def _side_effects(changed: list[str], carried: list[str]) -> list[str]:
    """Speak up about the places that the loss changes, of which it also reads the tensors in `carried`."""
    if carried:
        raise RuntimeError(
            f"The loss reads the tensor {listing(carried)} and replaces it. With jit=True its Python code runs only "
            'while it is traced, so the value would not carry over. Keep it in a buffer, or use jit="auto".'
        )
    if changed := list(dict.fromkeys(changed)):
        warn(
            f"The loss changes {listing(changed)}. With jit=True its Python code runs only while it is traced, so "
            "that will not happen at later steps. Keep running values in buffers, and return what you log as aux."
        )
    return changed


def _as_tensors(controls: Controls, packed: PackedState) -> tuple[Any, Any]:
    """The toggles and overrides with tensors on the state's device, so that a new value is no new trace."""
    scalar_device = packed.scalar_device

    def convert(value: Any) -> Any:
        if isinstance(value, Tensor):
            return to_device_async(value.detach().reshape(()).to(widest(scalar_device)), scalar_device)
        return (
            constant(float(value), widest(scalar_device), scalar_device).clone() if isinstance(value, Real) else value
        )

    toggles = {
        name: None if flag is None else to_device_async(flag, scalar_device).clone()
        for name, flag in controls.toggles.items()
    }
    return toggles, tree.map(convert, controls.overrides) if any(controls.overrides.values()) else controls.overrides
