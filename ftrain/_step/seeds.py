"""Warns when rounds of `init` with the default seed would draw the same random numbers again."""

from .._base.errors import warn
from .._modules.marks import Mark
from .._modules.model import Model
from .._modules.runs import Run
from .._state.packed import PackedState
from .config import StepConfig


class ReplayWatch:
    """Modules that were written back get a fresh seed. This covers copies, reloaded modules and plain tensors."""

    def __init__(self, config: StepConfig) -> None:
        self._adds_noise = bool(config.per_example and config.per_example.noise_multiplier)
        self._last: tuple[Run, int, Mark, list[int]] | None = None

    def observe(self, packed: PackedState) -> None:
        """Take a state that `init` has made with the default seed. One from the same weights is meant as a repeat."""
        model, weight = packed.layout.model, packed.weights()[next(iter(packed.layout.partitions_of))]
        modules = [id(site.module) for site in model.sites]
        last, self._last = self._last, (Run.of(model), int(packed.seed), Mark.of(weight), modules)
        if last is None or last[1] != packed.seed:
            return
        run, _, mark, last_modules = last
        goes_on = run.was_written_back or modules == last_modules
        is_spent = run.has_stepped and (self._adds_noise or (goes_on and _has_dropout(model)))
        if is_spent and not mark.matches(weight):
            warn(
                f"This state has the same seed as the last one that this step made, so it will draw the same "
                f"{'noise' if self._adds_noise else 'dropout masks'} again. Give each round its own: "
                "step.init(params, seed=n)."
            )


def _has_dropout(model: Model) -> bool:
    return any(
        isinstance(rate, float) and rate > 0
        for site in model.sites
        for name, rate in (vars(site.module).items() if site.training else ())
        if "drop" in name or (name == "p" and "Drop" in type(site.module).__name__)
    )
