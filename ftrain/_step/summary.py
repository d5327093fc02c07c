"""How a step prints."""

from collections.abc import Mapping
from dataclasses import dataclass

from .._autodiff.objective import Objective
from .._state.layout import LossKey
from .._tables import Table
from .._update.packed import PackedEngine
from .options import Options
from .whole import WholeStep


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
        facts = [
            (f"autodiff{'' if key is None else f' for {key!r}'}", str(own)) for key, own in self.objectives.items()
        ]
        return [*facts, ("whole step", str(self.whole)) if self.whole else ("update", str(self.packed))]
