"""Reads and checks the arguments `active=` and `hyper=`."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._base.errors import describe, listing, unknown
from .._base.numbers import is_flag
from .._base.tensors import alias
from .hyper import check_hyper
from .resolved import ResolvedSpec

Active: TypeAlias = str | Collection[str] | Mapping[Any, bool | Tensor] | None
Overrides: TypeAlias = Mapping[str, Any] | None


class Controls(NamedTuple):
    """`active=` and `hyper=` of one call, as `read_active` and `read_hyper` give them."""

    toggles: Mapping[str, Tensor | None]
    overrides: Mapping[str | None, Mapping[str, Any]]
    resting: tuple[Any, ...] = ()
    """The keys of the losses that sit out this call because of their `every`."""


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
        if name not in names and not (name is ... and isinstance(active, Mapping)):
            raise unknown("partition", name, names)
    if not isinstance(active, Mapping):
        return {name: None for name in resolved.trained if name in active}
    if missing := [name for name in resolved.trained if name not in active and ... not in active]:
        raise ValueError(
            f"active says nothing of {listing(missing)}. A dict must give every partition a bool, or have the "
            "key `...` for the rest."
        )
    toggles: dict[str, Tensor | None] = {}
    for name in resolved.trained:
        flag = active[name if name in active else ...]
        if isinstance(flag, Tensor) and flag.dtype == torch.bool and flag.ndim == 0:
            toggles[name] = alias(flag)
        elif not is_flag(flag):
            raise TypeError(f"active[{name!r}] must be a bool or a 0-d bool tensor, not {describe(flag)}.")
        elif flag:
            toggles[name] = None
    return toggles


def read_hyper(resolved: ResolvedSpec, hyper: Overrides) -> dict[str | None, dict[str, Any]]:
    """The overrides by partition, and under None those for the clips that span the partitions."""
    overrides: dict[str | None, dict[str, Any]] = {}
    if hyper is None:
        return overrides
    stages: dict[str | None, tuple[Any, ...]] = {None: resolved.clips}
    stages.update({name: partition.stages for name, partition in resolved.kept.items()})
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
        if len({hasattr(stage, "_is_spike") for _, stage in takers}) > 1:
            raise ValueError(
                f"hyper= can't tell skip_large_gradients's {name} from a clip's. Give the one that changes a schedule, "
                "or a 0-d tensor that you update in place."
            )
        for owner, stage in takers:
            check_hyper(stage._hyperparameters[name], value)
            stage._check_override(name, value)
            overrides.setdefault(owner, {})[name] = tuple(value) if stage._hyperparameters[name].length else value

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
