"""The arguments `active=` and `hyper=`, and what they make of a program for one update."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .._messages import describe, listing, unknown
from .._tensors import alias, root
from ._hyper import check_hyper, declared, evaluate
from ._program import Part, Program

Active: TypeAlias = str | Collection[str] | Mapping[str, bool | Tensor] | None
Overrides: TypeAlias = Mapping[str, Any] | None


def read_active(program: Program, active: Active) -> dict[str, Tensor | None]:
    """The partitions that may step, in order, each with its tensor toggle if it has one."""
    if active is None:
        return dict.fromkeys(program.trained)
    if isinstance(active, str):
        active = [active]
    if not isinstance(active, Collection) or isinstance(active, Tensor):
        raise TypeError(
            f"active must be a partition's name, a collection of names or a dict of bools, not {describe(active)}."
        )
    names = [part.name for part in program.parts]
    for name in active:
        if name not in names:
            raise unknown("partition", name, names)
    if not isinstance(active, Mapping):
        return {name: None for name in program.trained if name in active}
    if missing := [name for name in program.trained if name not in active]:
        raise ValueError(f"active says nothing of {listing(missing)}. A dict must give every partition a bool.")
    toggles: dict[str, Tensor | None] = {}
    for name in program.trained:
        flag = active[name]
        if isinstance(flag, Tensor) and flag.dtype == torch.bool and flag.ndim == 0:
            toggles[name] = alias(flag)
        elif not isinstance(flag, bool | np.bool_):
            raise TypeError(f"active[{name!r}] must be a bool or a 0-d bool tensor, not {describe(flag)}.")
        elif flag:
            toggles[name] = None
    return toggles


def read_hyper(program: Program, hyper: Overrides) -> dict[str | None, dict[str, Any]]:
    """The overrides for each partition, and under None those for the clips that span the partitions."""
    stages: dict[str | None, tuple[Any, ...]] = {None: program.clips}
    stages.update({name: part.clips + part.rules for name, part in program.trained.items()})
    overrides: dict[str | None, dict[str, Any]] = {owner: {} for owner in stages}
    if hyper is None:
        return overrides
    if not isinstance(hyper, Mapping):
        raise TypeError(
            f"hyper must be a dict such as {{'lr': 0.1}} or {{'gen': {{'lr': 0.1}}}}, not {describe(hyper)}."
        )

    def put(owners: Collection[str | None], name: str, value: Any) -> None:
        candidates = [(owner, stage) for owner in owners for stage in stages[owner]]
        takers = [(owner, stage) for owner, stage in candidates if name in declared(stage)]
        if not takers:
            known = dict.fromkeys(known for _, stage in candidates for known in declared(stage))
            raise unknown("hyperparameter", name, known)
        for owner, stage in takers:
            check_hyper(stage, name, value)
            stage._check_override(name, value)
            overrides[owner][name] = value

    for name, value in hyper.items():
        if not isinstance(value, Mapping):
            put(stages, name, value)
    for owner, values in hyper.items():  # second, so that the more specific wins
        if isinstance(values, Mapping):
            if owner not in program.trained:
                raise unknown("partition", owner, program.trained)
            for name, value in values.items():
                put([owner], name, value)
    return overrides


@dataclass(frozen=True)
class Setting:
    """One partition's hyperparameters for one update, as tensors."""

    part: Part
    shared_clips: list[tuple[Any, dict[str, Any]]]
    clips: list[tuple[Any, dict[str, Any]]]
    rules: list[dict[str, Any]]
    doubts: list[Tensor]
    """For each value that could not be checked on the host, whether it is in range."""

    @classmethod
    def at(
        cls, program: Program, name: str, overrides: Mapping[str | None, Mapping[str, Any]], count: Tensor
    ) -> "Setting":
        part, doubts = program.trained[name], list[Tensor]()
        return cls(
            part,
            [(clip, evaluate(clip, overrides[None], count, doubts)) for clip in program.clips],
            [(clip, evaluate(clip, overrides[name], count, doubts)) for clip in part.clips],
            [evaluate(rule, overrides[name], count, doubts) for rule in part.rules],
            doubts,
        )

    @property
    def lr(self) -> Tensor | None:
        return next((h.get("lr") for rule, h in zip(self.part.rules, self.rules) if rule is self.part.optimizer), None)

    def gain(self, gain: Tensor, total_squares: Tensor, own_squares: Tensor) -> Tensor:
        """`gain` times every clip's factor, given the squared norms of all the gradients and of this partition's."""
        clipped = None
        for clips, squares in ((self.shared_clips, total_squares), (self.clips, own_squares)):
            for clip, h in clips:
                factor = clip._factor(root(squares) if clipped is None else root(squares) * clipped, h)
                clipped = factor if clipped is None else clipped * factor
        return gain if clipped is None else gain * clipped

    def coefficients(self, step: Tensor) -> list[dict[str, Tensor]]:
        """What each rule's `apply` gets, for leaves that are about to take their update number `step`, from 1."""
        return [rule.coefficients({**h, "step": step}) for rule, h in zip(self.part.rules, self.rules)]
