"""`jit=True`: hands `run_step` to the compiler, and makes `Info`s of what the compiled step returns."""

from functools import partial
from typing import Any

from .._distributed.comm import LOCAL
from .._grad.sources import LossGrads
from .._jit.microbatches import CompiledMicrobatches
from .._jit.step import run_whole_step
from .._jit.traces import Traces
from .._optim_core.controls import Controls
from .._state.layout import LossKey
from .._state.packed import Commit, PackedState
from .info import Info
from .plan import Planner
from .run import run_step


def run_compiled(
    traces: Traces,
    planner: Planner,
    packed: PackedState,
    source: LossGrads,
    controls: Controls,
    commit: Commit,
) -> dict[LossKey, Info] | None:
    """None, with nothing written, if there is no compiler."""
    if traces.failure:
        return None
    if CompiledMicrobatches.serves(source):
        source = CompiledMicrobatches(traces, source.args, packed, controls)
        return run_step(planner.plan(packed, controls, "eager"), packed, source, controls, LOCAL, commit)[1]
    traced, donate = partial(_run_traced, planner), planner.config.donate
    if (results := run_whole_step(traces, traced, packed, source.args, controls, commit, donate)) is None:
        return None
    fields, aux = results
    return {key: Info(**values, aux=aux.get(key)) for key, values in fields.items()}


def _run_traced(
    planner: Planner, packed: PackedState, source: LossGrads, controls: Controls, commit: Commit
) -> tuple[PackedState, Any, Any]:
    """`run_step`, with each `aux` apart from the other fields of its `Info`, since `aux` need not be a pytree."""
    new, infos = run_step(planner.plan(packed, controls, "traced"), packed, source, controls, LOCAL, commit)
    fields = {key: {name: v for name, v in vars(info).items() if name != "aux"} for key, info in infos.items()}
    return new, fields, {key: info.aux for key, info in infos.items() if info.aux is not None}
