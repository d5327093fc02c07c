"""How a step prints: what it was asked to do, then how it does that, and why."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import TypeAlias

from .._autodiff.objective import Objective
from .._brief import brief, some
from .._loss_scale import DynamicScale
from .._state.layout import LossKey
from .._tables import Table, number
from .._update.packed import PackedEngine
from ..optim._summary import call, stages
from .options import Options
from .whole import WholeStep

MOST = 6
"""Of losses, and of partitions."""

Facts: TypeAlias = Iterator[tuple[str, str]]


@dataclass(frozen=True)
class Summary:
    options: Options
    objectives: Mapping[LossKey, Objective]
    packed: PackedEngine
    whole: WholeStep | None

    def __str__(self) -> str:
        return str(Table(self._title(), notes=[f"{label}: {fact}" for label, fact in self._facts()]))

    def html(self) -> str:
        return Table(self._title(), rows=self._facts()).html()

    def _title(self) -> str:
        return f"TrainStep in {self.options.policy.compute}"

    def _facts(self) -> list[tuple[str, str]]:
        return [*self._losses(), *self._optimizers(), *self._settings(), *self._engines(), *self._update()]

    def _losses(self) -> Facts:
        for loss in self.options.losses[:MOST]:
            yield f"loss{_for(loss.key)}", brief(loss.function)
        yield from _more("losses", len(self.options.losses))

    def _optimizers(self) -> Facts:
        program = self.options.program
        if program.clips:
            yield "across partitions", ", ".join(map(call, program.clips))
        for part in program.parts[:MOST]:
            yield f"partition {brief(part.name)}" if program.partitioned else "optimizer", ", ".join(stages(part))
        yield from _more("partitions", len(program.parts))

    def _settings(self) -> Facts:
        options, scale = self.options, self.options.loss_scale
        if isinstance(scale, DynamicScale):
            changed = [
                f"{name}={value}"
                for name, value in vars(scale).items()
                if name != "init_scale" and value != getattr(DynamicScale, name)
            ]
            yield "loss scale", ", ".join([f"dynamic, from {number(scale.init_scale)}", *changed])
        elif scale.init_scale != 1:
            yield "loss scale", f"static, {number(scale.init_scale)}"
        given = {
            "keep_fp32": options.policy.keep_fp32,
            "emulate": options.policy.emulate,
            "unused": None if options.unused == "skip" else options.unused,
            "batch_weight": options.batch_weight,
            "per_example": options.per_example,
            "donate": options.donate or None,
            "shard": options.shard,
        }
        if shown := [f"{name}={brief(value)}" for name, value in given.items() if value is not None]:
            yield "options", ", ".join(shown)
        if options.mesh is not None:
            yield "ranks", " x ".join(map(str, options.mesh.shape))

    def _engines(self) -> Facts:
        """Those that had to give up torch.func come first."""
        objectives = sorted(self.objectives.items(), key=lambda pair: not pair[1].fallback)
        for key, objective in islice(objectives, MOST):
            yield f"autodiff{_for(key)}", str(objective)
        yield from _more("engines", len(objectives))

    def _update(self) -> Facts:
        if self.whole:
            yield "whole step", str(self.whole)
            if not self.whole.failure:
                return
        kept = self.options.program.kept
        loose = {name: part for name, part in kept.items() if part.storage.loose}
        kinds = {
            rule._kind(): None for part in loose.values() for _, rule in part.prefixed if rule.scope != "elementwise"
        }
        why = f"because {some(kinds, len(kinds))} {'needs' if len(kinds) == 1 else 'need'} whole leaves"
        if not loose:
            yield "update", str(self.packed)
        elif len(loose) == len(kept):
            yield "update", f"not fused, {why}"
        else:
            yield "not fused", f"{some(map(brief, loose), len(loose))}, {why}"
            yield "update", str(self.packed)


def _for(key: LossKey) -> str:
    return "" if key is None else f" for {brief(key)}"


def _more(kind: str, count: int) -> Facts:
    if count > MOST:
        yield f"more {kind}", f"{count - MOST:,}"
