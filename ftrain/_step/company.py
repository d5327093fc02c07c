"""A step's dealings with the other ranks, around the work that one process does too."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import fields
from functools import partial
from numbers import Real
from typing import Any

from torch import Tensor

from .. import tree
from .._base.modes import is_transformed
from .._base.paths import by_path
from .._distributed.exchange import Exchange, strayed
from .._distributed.process_groups import ProcessGroups, digest
from .._grad.objective import Objective
from .._state.flat_group import FlatGroup
from .._state.layout import Layout, LossKey
from .._state.packed import PackedState
from .._update.verdict import Request
from .config import StepConfig
from .ranks import DistributedExternalGrads, DistributedLossGrads
from .run import Controls
from .sources import LossGrads, Source


class DistributedStep:
    """For the states of one layout, under a mesh or with DTensors among their leaves."""

    def __init__(self, config: StepConfig, objectives: Mapping[LossKey, Objective], packed: PackedState) -> None:
        self.exchange = Exchange(packed, config.mesh, config.shard)
        self._structure = structure(config, packed.layout)
        self._digest = digest(sorted(self._structure.items()))
        self._leaf_factors: int | None = None
        has_dtensors = any(shard_spec.given for shard_spec in packed.layout.shard_specs.values())
        reason = "the weights are DTensors" if has_dtensors else 'shard="params"' if self.exchange.blocks else None
        if has_dtensors and (config.jit is True or config.per_example):
            raise ValueError("Weights that are DTensors can't be trained with jit=True or per_example. Leave that out.")
        for objective in objectives.values() if reason else ():
            if objective.autodiff == "func":
                raise ValueError(f'torch.func can\'t run this step: {reason}. Use autodiff="auto" or "autograd".')
            objective.fallback = reason

    def source(self, own: Source, packed: PackedState) -> Source:
        if is_transformed():
            raise RuntimeError("A step on several ranks can't run inside a torch.func transform. Call it outside.")
        if isinstance(own, LossGrads):
            return DistributedLossGrads(own, self.exchange, packed)
        return DistributedExternalGrads(own, self.exchange, packed)

    def agree(self, call: str, packed: PackedState, controls: Controls) -> Controls:
        """Meet the other ranks, and check what the host can see. The controls returned check the rest."""
        numbers = {path: float(value) for path, value in _overrides(controls).items() if isinstance(value, Real)}
        if self._leaf_factors is None:
            self._leaf_factors = digest(controls.leaf_factors)
        facts = {
            "the call": call,
            "the number of the step": packed.calls,
            "active": {name: True if flag is None else "a tensor" for name, flag in controls.toggles.items()},
            "hyper": sorted(numbers.items()),
            "the structure": self._digest,
            "no_decay, no_trust or the layerwise factors, by their digest": self._leaf_factors,
        }
        process_groups = self.exchange.process_groups
        (is_new,) = process_groups.agree(facts, [not self.exchange.is_known(packed)], self._structure)
        witnesses = {"the weights or slots": strayed(process_groups, packed)} if is_new and call != "step.grad" else {}
        return controls._replace(pool=partial(self._pooled, witnesses))

    def _pooled(
        self, witnesses: Mapping[str, Tensor], request: Request, squares: Mapping[FlatGroup, Tensor], sound: Tensor
    ) -> tuple[dict[FlatGroup, Tensor], Tensor]:
        witnesses = {**witnesses, "the loss scale": request.scale}
        witnesses |= {f"active[{name}]": flag for name, flag in request.toggles.items() if flag is not None}
        for name, setting in request.settings.items():
            for k, values in enumerate([*setting.values, *(values for _, values in setting.shared_clips)]):
                witnesses |= {f"{path} in stage {k} of {name}": value for path, value in by_path(values).items()}
        return self.exchange.pooled(squares, sound, witnesses)


def together(config: StepConfig, layout: Layout) -> AbstractContextManager[None]:
    return ProcessGroups(config.mesh, list(layout.shard_specs.values())).together()


def structure(config: StepConfig, layout: Layout) -> dict[str, Any]:
    """All that decides which collectives there are and what they mean, by the words to report it in."""
    facts: dict[str, Any] = {
        f"the leaf {path!r}": f"number {i}, {leaf.dtype} {leaf.full_shape} in {[*layout.partitions_of.get(i, ())]}"
        + f", copied to {leaf.half}" * bool(leaf.half)
        for i, (path, leaf) in enumerate(zip(layout.paths, layout.leaves))
    }
    for name, partition in config.resolved.kept.items():
        for k, stage in enumerate((*partition.stages, *config.resolved.clips)):
            facts |= {f"{path} in stage {k} of {name}": value for path, value in _numbers(stage).items()}
    return facts | {
        "the partitions": repr((layout.optimizers, layout.storage)),
        "the losses": layout.losses,
        "the precision": repr((config.policy.compute, config.loss_scale)),
        "the options": (config.shard, config.unused, config.batch_weight is not None),
    }


def _numbers(stage: Any) -> dict[str, float]:
    """The numbers and flags among a spec's arguments. The rest may print differently in each process."""
    arguments = by_path({field.name: getattr(stage, field.name) for field in fields(stage)})
    return {path: value for path, value in arguments.items() if isinstance(value, int | float)}


def _overrides(controls: Controls) -> dict[str, Any]:
    paths, values, _ = tree.flatten_with_path(controls.overrides)
    return {".".join(map(str, path)): value for path, value in zip(paths, values)}
