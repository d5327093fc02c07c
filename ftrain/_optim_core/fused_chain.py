"""A run of rules, and the names that their slots have in a state."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .stage import Stage

COUNT = "count"
"""In `opt_state[partition]`: the partition's applied updates, which schedules get."""
STEP = "step"
"""In `opt_state[partition]`: each leaf's applied updates, which bias corrections use."""

Coefficients: TypeAlias = Sequence[Mapping[str, Tensor]]
"""For each rule, what its `coefficients` gave."""


@dataclass(frozen=True)
class FusedChain:
    """Rules without their hyperparameters: all that compiled code may depend on."""

    rules: tuple[Stage, ...]
    prefixes: tuple[str, ...]
    """What each rule's slots begin with in a state: nothing for the optimizer, `"ema."` for an average."""
    slots: tuple[tuple[tuple[str, str], ...], ...]
    """For each elementwise rule, its own name for each of its slots, and the name in the state."""

    @classmethod
    def of(cls, rules: Sequence[Stage]) -> "FusedChain":
        names = [type(rule).__name__ for rule in rules]
        prefixes = tuple(
            "" if rule.role == "optimizer" else f"{name}{f'_{k}' if name in names[:k] else ''}."
            for k, (rule, name) in enumerate(zip(rules, names))
        )
        example = torch.zeros(2, 2, device="cpu")
        slots = tuple(
            tuple((own, in_state(prefix, own)) for own in rule.slots(example)) if rule.scope == "elementwise" else ()
            for rule, prefix in zip(rules, prefixes)
        )
        return cls(tuple(map(_without_hyperparameters, rules)), prefixes, slots)

    @cached_property
    def slot_names(self) -> tuple[str, ...]:
        return tuple(name for names in self.slots for _, name in names)

    def apply(
        self, grad: Tensor, param: Tensor, slots: Mapping[str, Tensor], coefficients: Coefficients
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Run elementwise rules on real tensors of one shape. Gives the new weights and slots."""
        new_slots = {}
        for rule, names, c in zip(self.rules, self.slots, coefficients):
            value, written = rule.apply(grad, param, {own: slots[name] for own, name in names}, c)
            if rule.role == "gradient":
                grad = value
            else:
                param = value
            for own, name in names:
                new_slots[name] = written[own]
        return param, new_slots


def in_state(prefix: str, own: str) -> str:
    """The name of a rule's slot in `opt_state[partition]`."""
    return prefix + own if prefix or own not in (COUNT, STEP) else f"{own}_"


def in_rule(prefix: str, name: str) -> str | None:
    """The inverse of `in_state`, or None for a slot of another rule."""
    if name in (COUNT, STEP) or name.rpartition(".")[0] != prefix.removesuffix("."):
        return None
    return name[:-1] if name in (f"{COUNT}_", f"{STEP}_") else name.removeprefix(prefix)


def _without_hyperparameters(rule: Any) -> Any:
    """A rule that reads `self.lr` in `apply` then fails, instead of having one value compiled in."""
    blank = copy.copy(rule)
    for name in {*rule._hyperparameters, *rule._not_maths} & vars(blank).keys():
        object.__setattr__(blank, name, None)
    return blank
