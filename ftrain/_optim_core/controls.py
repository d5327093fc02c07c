"""The arguments `active=` and `hyper=`, and what they make of a program for one update."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .._base.errors import describe, listing, unknown
from .._base.tensors import alias, constant, constants, safe_sqrt
from .fused_chain import in_state
from .hyper import check_hyper, evaluate
from .leaf_factors import LeafFactors
from .resolved import Partition, ResolvedSpec

Active: TypeAlias = str | Collection[str] | Mapping[str, bool | Tensor] | None
Overrides: TypeAlias = Mapping[str, Any] | None


def read_active(resolved: ResolvedSpec, active: Active) -> dict[str, Tensor | None]:
    """The partitions that may step, in order, each with its tensor toggle if it has one."""
    if active is None:
        return dict.fromkeys(resolved.trained)
    if isinstance(active, str):
        active = [active]
    if not isinstance(active, Collection) or isinstance(active, Tensor):
        raise TypeError(
            f"active must be a partition's name, a collection of names or a dict of bools, not {describe(active)}."
        )
    names = [partition.name for partition in resolved.partitions]
    for name in active:
        if name not in names:
            raise unknown("partition", name, names)
    if not isinstance(active, Mapping):
        return {name: None for name in resolved.trained if name in active}
    if missing := [name for name in resolved.trained if name not in active]:
        raise ValueError(f"active says nothing of {listing(missing)}. A dict must give every partition a bool.")
    toggles: dict[str, Tensor | None] = {}
    for name in resolved.trained:
        flag = active[name]
        if isinstance(flag, Tensor) and flag.dtype == torch.bool and flag.ndim == 0:
            toggles[name] = alias(flag)
        elif not isinstance(flag, bool | np.bool_):
            raise TypeError(f"active[{name!r}] must be a bool or a 0-d bool tensor, not {describe(flag)}.")
        elif flag:
            toggles[name] = None
    return toggles


def read_hyper(resolved: ResolvedSpec, hyper: Overrides) -> dict[str | None, dict[str, Any]]:
    """The overrides for each partition, and under None those for the clips that span the partitions."""
    stages: dict[str | None, tuple[Any, ...]] = {None: resolved.clips}
    stages.update({name: partition.stages for name, partition in resolved.kept.items()})
    overrides: dict[str | None, dict[str, Any]] = {owner: {} for owner in stages}
    if hyper is None:
        return overrides
    if not isinstance(hyper, Mapping):
        raise TypeError(
            f"hyper must be a dict such as {{'lr': 0.1}} or {{'gen': {{'lr': 0.1}}}}, not {describe(hyper)}."
        )

    def put(owners: Collection[str | None], name: str, value: Any) -> None:
        candidates = [(owner, stage) for owner in owners for stage in stages[owner]]
        takers = [(owner, stage) for owner, stage in candidates if name in stage._hyperparameters]
        if not takers:
            known = dict.fromkeys(known for _, stage in candidates for known in stage._hyperparameters)
            raise unknown("hyperparameter", name, known)
        for owner, stage in takers:
            check_hyper(stage._hyperparameters[name], value)
            stage._check_override(name, value)
            overrides[owner][name] = value

    for name, value in hyper.items():
        if not isinstance(value, Mapping):
            put(stages, name, value)
    for owner, values in hyper.items():  # second, so that the more specific wins
        if isinstance(values, Mapping):
            if owner not in resolved.kept:
                raise unknown("partition", owner, resolved.kept)
            for name, value in values.items():
                put([owner], name, value)
    return overrides


@dataclass(frozen=True)
class HyperValues:
    """One partition's hyperparameters for one update, as tensors."""

    partition: Partition
    values: list[dict[str, Any]]
    """For each of the part's `stages`, of which its rules are the first."""
    shared_clips: list[tuple[Any, dict[str, Any]]]
    doubts: list[Tensor]
    """For each value that could not be checked on the host, whether it is in range."""
    factors: Sequence[Mapping[str, Sequence[float]]] = ()
    """From `LeafFactors`."""

    @classmethod
    def at(
        cls,
        resolved: ResolvedSpec,
        name: str,
        overrides: Mapping[str | None, Mapping[str, Any]],
        count: Tensor,
        leaf_factors: LeafFactors | None = None,
    ) -> "HyperValues":
        partition, doubts = resolved.kept[name], list[Tensor]()
        values = [evaluate(stage._hyperparameters, overrides[name], count, doubts) for stage in partition.stages]
        shared = [(clip, evaluate(clip._hyperparameters, overrides[None], count, doubts)) for clip in resolved.clips]
        return cls(partition, values, shared, doubts, leaf_factors.factors[name] if leaf_factors else ())

    def of(self, stage: Any) -> dict[str, Any]:
        return next(h for own, h in zip(self.partition.stages, self.values) if own is stage)

    @property
    def lr(self) -> Tensor | None:
        return self.of(self.partition.optimizer).get("lr")

    def gain(self, gain: Tensor, total_squares: Tensor, own_squares: Tensor) -> Tensor:
        """`gain` times every clip's factor, given the squared norms of all the gradients and of this partition's."""
        clipped, own_clips = None, [(clip, self.of(clip)) for clip in self.partition.clips]
        for clips, squares in ((self.shared_clips, total_squares), (own_clips, own_squares)):
            for clip, h in clips:
                factor = clip._factor(safe_sqrt(squares) if clipped is None else safe_sqrt(squares) * clipped, h)
                clipped = factor if clipped is None else clipped * factor
        return gain if clipped is None else gain * clipped

    def coefficients(
        self, k: int, step: Tensor, scalars: Mapping[str, Tensor], leaves: int | Sequence[int]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """What rule `k` gets as `c`, and its next scalars, for one leaf or for a vector of them.

        `step` is the number of the update that they are about to take, from 1.
        """
        (prefix, rule), h = self.partition.prefixed[k], self.values[k] | {"step": step}
        for name, factors in (self.factors[k] if self.factors else {}).items():
            if isinstance(leaves, int):
                h[name] = h[name] * factors[leaves]
            else:
                h[name] = h[name] * constants(tuple([factors[i] for i in leaves]), step.dtype, step.device)
        if rule._reads_leaf and isinstance(leaves, int):
            h["leaf"] = constant(float(leaves), step.dtype, step.device)
        names = {own: in_state(prefix, own) for own in rule.scalars()}
        c = rule.coefficients(h | {own: scalars[name] for own, name in names.items()})
        return c, {name: c[own].to(step.dtype) for own, name in names.items() if own in c}
