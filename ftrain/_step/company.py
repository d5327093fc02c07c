"""A step's dealings with the other ranks, around the work that one process does too."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import fields
from functools import partial
from numbers import Real
from typing import Any

from torch import Tensor

from .. import _torch, tree
from .._autodiff.objective import Objective
from .._distributed.exchange import Exchange, strayed
from .._distributed.team import Team, digest
from .._paths import by_path
from .._state.contents import Contents
from .._state.group import Group
from .._state.layout import Layout, LossKey
from .._update.verdict import Request
from .options import Options
from .ranks import ComputedOnRanks, GivenOnRanks
from .round import Controls
from .sources import Computed, Source


class Company:
    """For the states of one layout, under a mesh or with DTensors among their leaves."""

    def __init__(self, options: Options, objectives: Mapping[LossKey, Objective], contents: Contents) -> None:
        self.exchange = Exchange(contents, options.mesh, options.shard)
        self._structure = structure(options, contents.layout)
        self._digest = digest(sorted(self._structure.items()))
        self._traits: int | None = None
        has_dtensors = any(place.given for place in contents.layout.places.values())
        reason = "the weights are DTensors" if has_dtensors else 'shard="params"' if self.exchange.blocks else None
        if has_dtensors and (options.jit is True or options.per_example):
            raise ValueError("Weights that are DTensors can't be trained with jit=True or per_example. Leave that out.")
        for objective in objectives.values() if reason else ():
            if objective.autodiff == "func":
                raise ValueError(f'torch.func can\'t run this step: {reason}. Use autodiff="auto" or "autograd".')
            objective.fallback = reason

    def source(self, own: Source, contents: Contents) -> Source:
        if _torch.transform_level():
            raise RuntimeError("A step on several ranks can't run inside a torch.func transform. Call it outside.")
        if isinstance(own, Computed):
            return ComputedOnRanks(own, self.exchange, contents)
        return GivenOnRanks(own, self.exchange, contents)

    def agree(self, call: str, contents: Contents, controls: Controls) -> Controls:
        """Meet the other ranks, and check what the host can see. The controls returned check the rest."""
        numbers = {path: float(value) for path, value in _overrides(controls).items() if isinstance(value, Real)}
        if self._traits is None:
            self._traits = digest(controls.traits)
        facts = {
            "the call": call,
            "the number of the step": contents.calls,
            "active": {name: True if flag is None else "a tensor" for name, flag in controls.toggles.items()},
            "hyper": sorted(numbers.items()),
            "the structure": self._digest,
            "no_decay, no_trust or the layerwise factors, by their digest": self._traits,
        }
        team = self.exchange.team
        (is_new,) = team.agree(facts, [not self.exchange.is_known(contents)], self._structure)
        witnesses = {"the weights or slots": strayed(team, contents)} if is_new and call != "step.grad" else {}
        return controls._replace(pool=partial(self._pooled, witnesses))

    def _pooled(
        self, witnesses: Mapping[str, Tensor], request: Request, squares: Mapping[Group, Tensor], sound: Tensor
    ) -> tuple[dict[Group, Tensor], Tensor]:
        witnesses = {**witnesses, "the loss scale": request.scale}
        witnesses |= {f"active[{name}]": flag for name, flag in request.toggles.items() if flag is not None}
        for name, setting in request.settings.items():
            for k, values in enumerate([*setting.values, *(values for _, values in setting.shared_clips)]):
                witnesses |= {f"{path} in stage {k} of {name}": value for path, value in by_path(values).items()}
        return self.exchange.pooled(squares, sound, witnesses)


def together(options: Options, layout: Layout) -> AbstractContextManager[None]:
    return Team(options.mesh, list(layout.places.values())).together()


def structure(options: Options, layout: Layout) -> dict[str, Any]:
    """All that decides which collectives there are and what they mean, by the words to report it in."""
    facts: dict[str, Any] = {
        f"the leaf {path!r}": f"number {i}, {leaf.dtype} {leaf.whole_shape} in {[*layout.parts_of.get(i, ())]}"
        + f", copied to {leaf.half}" * bool(leaf.half)
        for i, (path, leaf) in enumerate(zip(layout.paths, layout.leaves))
    }
    for name, part in options.program.kept.items():
        for k, stage in enumerate((*part.stages, *options.program.clips)):
            facts |= {f"{path} in stage {k} of {name}": value for path, value in _numbers(stage).items()}
    return facts | {
        "the partitions": repr((layout.optimizers, layout.storage)),
        "the losses": layout.losses,
        "the precision": repr((options.policy.compute, options.loss_scale)),
        "the options": (options.shard, options.unused, options.batch_weight is not None),
    }


def _numbers(stage: Any) -> dict[str, float]:
    """The numbers and flags among a spec's arguments. The rest may print differently in each process."""
    arguments = by_path({field.name: getattr(stage, field.name) for field in fields(stage)})
    return {path: value for path, value in arguments.items() if isinstance(value, int | float)}


def _overrides(controls: Controls) -> dict[str, Any]:
    paths, values, _ = tree.flatten_with_path(controls.overrides)
    return {".".join(map(str, path)): value for path, value in zip(paths, values)}
