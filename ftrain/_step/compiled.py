"""`jit=True`: hands `run_step` to the compiler, and makes `Info`s of what the compiled step returns."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from .._distributed.comm import LOCAL
from .._grad.sources import LossGrads
from .._jit.step import CompiledStep
from .._optim_core.controls import Controls
from .._state.layout import LossKey
from .._state.packed import Commit, PackedState
from .info import Info
from .plan import Planner
from .run import run_step


def run_compiled(
    compiled: CompiledStep,
    planner: Planner,
    packed: PackedState,
    args: Sequence[Any],
    controls: Controls,
    commit: Commit,
) -> dict[LossKey, Info] | None:
    """None, with nothing written, if there is no compiler."""
    if (results := compiled.run(partial(_run_traced, planner), packed, args, controls, commit)) is None:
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
