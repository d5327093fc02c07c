"""A spec with its nesting resolved: the partitions, and for each the clips and rules in the order they run."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

from .._messages import listing
from .._paths import Index
from .._selectors import Selector, select
from ._hyper import declared

if TYPE_CHECKING:
    from ._clip import clip_by_global_norm
    from ._spec import Rule

DEFAULT = "default"
"""The name of the only partition of a spec that has no `partition`."""
COUNT = "count"
"""In `opt_state[partition]`: the partition's applied updates, which schedules get."""
STEP = "step"
"""In `opt_state[partition]`: each leaf's applied updates, which bias corrections use."""

Coefficients: TypeAlias = Sequence[Mapping[str, Tensor]]
"""For each rule of a partition, what its `coefficients` gave."""


@dataclass(frozen=True)
class Maths:
    """A partition's rules without their hyperparameters: all that compiled code may depend on."""

    rules: tuple[Rule, ...]
    slots: tuple[tuple[tuple[str, str], ...], ...]
    """For each rule, its own name for each of its slots, and the name in the state."""

    @cached_property
    def slot_names(self) -> tuple[str, ...]:
        return tuple(name for names in self.slots for _, name in names)

    def apply(
        self, grad: Tensor, param: Tensor, slots: Mapping[str, Tensor], coefficients: Coefficients
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Run the rules on real tensors of one shape. Gives the last gradient, and the new weights and slots."""
        new_slots = {}
        for rule, names, c in zip(self.rules, self.slots, coefficients):
            value, written = rule.apply(grad, param, {own: slots[name] for own, name in names}, c)
            if rule.role == "gradient":
                grad = value
            else:
                param = value
            for own, name in names:
                new_slots[name] = written[own]
        return grad, param, new_slots


@dataclass(frozen=True, eq=False)
class Part:
    """One partition."""

    name: str = DEFAULT
    selector: Selector = ...
    clips: tuple[clip_by_global_norm, ...] = ()
    rules: tuple[Rule, ...] = ()
    frozen: bool = False

    @cached_property
    def optimizer(self) -> Rule | None:
        return next((rule for rule in self.rules if rule.role == "optimizer"), None)

    @cached_property
    def maths(self) -> Maths:
        taken, slots = {COUNT, STEP}, []
        for position, rule in enumerate(self.rules):
            own = rule.slots(torch.zeros(2, 2, device="cpu"))
            slots.append(tuple((name, f"{name}_{position}" if name in taken else name) for name in own))
            taken.update(own)
        return Maths(tuple(map(_without_hyperparameters, self.rules)), tuple(slots))

    def first_slots(self, param: Tensor) -> dict[str, Tensor]:
        """The slots that real weights start with, by their names in the state."""
        made = [rule.slots(param) for rule in self.rules]
        return {name: slots[own] for slots, names in zip(made, self.maths.slots) for own, name in names}


@dataclass(frozen=True, eq=False)
class Program:
    """What a spec does."""

    parts: tuple[Part, ...]
    clips: tuple[clip_by_global_norm, ...] = ()
    """Those that come before the partitions, and span them."""
    partitioned: bool = False
    overlap: bool = False

    @cached_property
    def trained(self) -> dict[str, Part]:
        """The partitions that are not frozen, in order."""
        return {part.name: part for part in self.parts if not part.frozen}

    def assign(self, index: Index, leaves: Sequence[Tensor], trainable: set[int]) -> dict[str, tuple[int, ...]]:
        """The numbers of the leaves that each trained partition takes."""
        taken = {
            part.name: select(part.selector, index, leaves, f"partition {part.name!r}")
            for part in self.parts
            if part.selector is not ...
        }
        rest = set(range(len(leaves))).difference(*taken.values())
        taken = {part.name: taken.get(part.name, rest) for part in self.parts}

        owners = {i: [name for name, numbers in taken.items() if i in numbers] for i in sorted(trainable)}
        frozen = set().union(*(taken[part.name] for part in self.parts if part.frozen))
        members = {name: tuple(sorted(taken[name] & trainable - frozen)) for name in self.trained}
        shared = [i for i, names in owners.items() if len(names) > 1]
        if shared and not self.overlap:
            raise ValueError(
                f"{listing(' = '.join(index.names[i]) for i in shared)}: in more than one partition "
                f"({listing(owners[shared[0]])}). Narrow the selectors, use `...` for the rest, or pass overlap=True "
                "to apply each in turn."
            )
        for part in self.parts:
            if not (taken[part.name] or part.selector is ... if part.frozen else members[part.name]):
                raise self._empty(part, index, taken[part.name])
        if orphans := [index.paths[i] for i, names in owners.items() if not names]:
            raise ValueError(
                f"{listing(orphans)}: trainable, but in no partition. Widen a selector, or add a partition for the "
                "rest, such as `(..., optim.frozen())`."
            )
        return members

    def _empty(self, part: Part, index: Index, matched: set[int]) -> ValueError:
        if not self.partitioned:
            return ValueError(
                "There is no trainable leaf. Give init floating-point tensors, or a module with parameters that "
                "have requires_grad=True."
            )
        cause = (
            f"takes only frozen leaves ({listing(index.paths[i] for i in sorted(matched))})"
            if matched
            else f"takes none of {listing(index.paths)}"
        )
        return ValueError(
            f"Partition {part.name!r} has no trainable leaf: its selector {part.selector!r} {cause}. "
            "Correct the selector, or remove the partition."
        )


def _without_hyperparameters(rule: Any) -> Any:
    """A rule that reads `self.lr` in its maths then fails, instead of having one value compiled in."""
    blank = copy.copy(rule)
    for name in declared(rule):
        object.__setattr__(blank, name, None)
    return blank
