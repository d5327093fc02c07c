"""`jit=True`: `run_step` traced and compiled, with a trace for each kind of call."""

from __future__ import annotations

import copy
import operator
import types
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import tree
from .._base.errors import first_line, listing, warn
from .._base.profiling import phase
from .._base.tensors import constant, to_device_async, widest
from .._grad.objective import SHARED, Objective
from .._grad.sources import LossGrads
from .._optim_core.controls import Controls
from .._optim_core.resolved import ResolvedSpec
from .._state.layout import Layout, LossKey
from .._state.packed import Commit, PackedState
from .._state.streams import Stream
from .graph import with_autograd_fallback
from .guards import Guards
from .randomness import RandomOpRecorder
from .reads import UsedNames
from .signature import of_tensor
from .trace import Trace, TraceInputs

MANY = 8
"""From this many traces on, something is probably changing at every step."""
KEPT = 64

RunStep: TypeAlias = Callable[[PackedState, LossGrads, Controls, Commit], tuple[PackedState, Any, Any]]
"""The step to trace. It returns the next state, a pytree of tensors, and anything else that may hold tensors."""


@dataclass
class _Entry:
    """A trace, with the guards that say whether it still holds."""

    trace: Trace
    guards: Guards
    sources: list[str | Tensor]
    """For each tensor that the trace captured, its path among the guards, or the tensor itself if it has none."""
    has_hidden: bool
    """Whether a captured tensor of the user's has no path. Any object that is replaced may then have held it."""

    def captured(self) -> list[Tensor] | None:
        """The captured tensors as they are now, or None if the trace is stale."""
        if not self.guards.is_current():
            if (now := self.guards.resnapshot()).guarded_values != self.guards.guarded_values:
                return None
            if self.has_hidden and set(self.guards.replaced_objects(now)).difference(self.sources):
                return None
            self.guards = now
        found = [self.guards.tensors[source] if isinstance(source, str) else source for source in self.sources]
        return found if list(map(of_tensor, found)) == self.trace.captured_key else None


class CompiledStep:
    def __init__(self, resolved: ResolvedSpec, objectives: Mapping[LossKey, Objective], donate: bool) -> None:
        self.resolved, self.objectives, self.donate = resolved, objectives, donate
        self.traces, self.failure = 0, ""
        self._entries: weakref.WeakKeyDictionary[Layout, dict[Hashable, list[_Entry]]] = weakref.WeakKeyDictionary()

    def __str__(self) -> str:
        if self.failure:
            return f"not compiled ({self.failure})"
        return f"compiled, in {self.traces} trace{'s' * (self.traces > 1)}" if self.traces else "compiled when called"

    def run(
        self, run_step: RunStep, packed: PackedState, args: Sequence[Any], controls: Controls, commit: Commit
    ) -> tuple[Any, Any] | None:
        """Take the step, compiling it first if need be. Returns the last two results of `run_step`.

        None, with nothing written, if there is no compiler.
        """
        if self.failure:
            return None
        inputs = TraceInputs(packed, (args, *_as_tensors(controls, packed), controls.resting), self.donate)
        entries = self._entries.setdefault(packed.layout, {}).setdefault(inputs.key, [])
        for entry in entries:
            if (captured := entry.captured()) is not None:
                break
        else:
            self._count(entries)
            if (made := self._make(run_step, inputs)) is None:
                return None
            entry, captured = made, made.captured()
            entries[:] = [entry, *entries[:KEPT]]

        results: list[Any] = []

        def seed() -> int:
            keys = (
                key
                for key, objective in self.objectives.items()
                if controls.toggles.keys() & objective.spec.partitions and key not in controls.resting
            )
            return Stream.of(packed, SHARED if SHARED in self.objectives else next(keys, None), 0).seed

        def write() -> PackedState:
            assert captured is not None
            results.extend(entry.trace.run(inputs, captured, seed))
            return results[0]

        with phase("compiled_step"):
            commit(write)
        return results[1], results[2]

    def _make(self, run_step: RunStep, inputs: TraceInputs) -> _Entry | None:
        """Trace and compile. An eager warm-up run comes first, to raise any error and to show what the loss reads."""
        tables = {
            id(table) for group in inputs.packed.flat_buffers for table in group.row_leaves
        }  # cached, as a trace can't
        reads = UsedNames()
        draws = RandomOpRecorder(same_weights=not any(partition.sam for partition in self.resolved.partitions))

        def run(packed: PackedState, arguments: Any, objectives: Any, commit: Commit) -> tuple[PackedState, Any, Any]:
            args, toggles, overrides, resting = arguments
            return run_step(packed, LossGrads(objectives, args, toggles), Controls(toggles, overrides, resting), commit)

        with torch.compiler.set_stance("force_eager"), reads.recording():
            run(inputs.packed, inputs.arguments, self.objectives, lambda write: inputs.packed)
        before = self._guards(inputs, reads)
        watched = {key: copy.copy(objective) for key, objective in self.objectives.items()}
        for objective in watched.values():
            loss_fn = draws.forbid_reseeding(objective.loss_fn)
            objective.loss_fn = with_autograd_fallback(loss_fn) if objective.autodiff == "auto" else loss_fn
        try:
            trace = Trace(partial(run, objectives=watched, commit=operator.call), inputs, draws, self.donate)
        finally:
            after = before.resnapshot()
            if replaced := before.replaced_tensors(after):  # by fake tensors
                before.restore()
        carried = [at for at in replaced if any(before.tensors.get(at) is tensor for tensor in trace.captured)]
        guards = before.resnapshot(
            _side_effects(before.changed_paths(after) + [at for at in replaced if at in before.tensors], carried)
        )
        paths = {id(tensor): path for path, tensor in guards.tensors.items()}
        has_hidden = any(id(tensor) not in paths and id(tensor) not in tables for tensor in trace.captured)
        entry = _Entry(trace, guards, [paths.get(id(tensor), tensor) for tensor in trace.captured], has_hidden)
        try:
            trace.compile(inputs)
        except Exception as error:
            self.failure = first_line(error)
            for objective in self.objectives.values():
                objective.is_traced = False
            warn(
                f"The step could not be compiled ({self.failure}). It runs eagerly instead. Compiling needs a C++ "
                'compiler (on a GPU, Triton). jit="auto" silences this.'
            )
            return None
        return entry

    def _guards(self, inputs: TraceInputs, reads: UsedNames) -> Guards:
        model, resolved = inputs.packed.layout.model, self.resolved
        roots: dict[str, Any] = {path or "model": entry for path, entry in zip(model.entry_paths, model.entries)}
        for key, objective in self.objectives.items():
            roots[{None: "loss_fn", SHARED: "shared"}.get(key, f"loss_fn[{key!r}]")] = objective.spec.function
        roots |= {
            "batch_weight": next(iter(self.objectives.values())).batch_weight,
            "arguments": inputs.signature.objects,
        }
        stages = [*resolved.clips, *(stage for partition in resolved.partitions for stage in partition.stages)]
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
                now = old.resnapshot()
                cause = listing(old.changed_paths(now) or old.replaced_objects(now))
            warn(
                f"jit=True is compiling this step for the {self.traces}th time, now because {cause} changed. Pad "
                'batches to a few shapes, pass changing numbers as tensors, or use jit="auto".'
            )


def _side_effects(changed: list[str], carried: list[str]) -> list[str]:
    """Warn of the paths that the loss changes. Refuse it if it also reads the tensors at the paths in `carried`."""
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
    if not controls.overrides and set(map(type, controls.toggles.values())) <= {types.NoneType}:
        return controls.toggles, controls.overrides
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
    return toggles, tree.map(convert, controls.overrides) if controls.overrides else controls.overrides
