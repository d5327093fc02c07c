"""The static part of a state: everything but the values."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import torch

from .._zero import Expected
from .group import Group, Leaf
from .model import Model

LossKey: TypeAlias = str | tuple[str, ...] | None
"""A key of the dict of losses, or None for a single loss."""


@dataclass(frozen=True, eq=False)
class Layout:
    model: Model
    leaves: tuple[Leaf, ...]
    members: dict[str, tuple[int, ...]]
    """The leaves of each trained partition."""
    slots: dict[str, tuple[str, ...]]
    losses: tuple[LossKey, ...]
    dynamic: bool
    """Whether the loss scales are."""
    _groups: dict[tuple[torch.device, ...], tuple[Group, ...]] = field(default_factory=dict, init=False, repr=False)
    _expected: dict[tuple[torch.device, ...], Expected] = field(default_factory=dict, init=False, repr=False)

    @property
    def paths(self) -> tuple[str, ...]:
        return self.model.index.paths

    @cached_property
    def parts_of(self) -> dict[int, tuple[str, ...]]:
        """The partitions of each trained leaf."""
        found = defaultdict(list)
        for name, members in self.members.items():
            for i in members:
                found[i].append(name)
        return {i: tuple(found[i]) for i in sorted(found)}

    @cached_property
    def frozen(self) -> tuple[int, ...]:
        return tuple(i for i in range(len(self.leaves)) if i not in self.parts_of)

    @cached_property
    def is_promoted(self) -> bool:
        """Whether a leaf that was given in half precision is trained."""
        return any(self.leaves[i].given.itemsize == 2 for i in self.parts_of)

    def groups(self, devices: tuple[torch.device, ...]) -> tuple[Group, ...]:
        """The packing for leaves on these devices."""
        if devices not in self._groups:
            alike: dict[Any, dict[int, Leaf]] = defaultdict(dict)
            for i, parts in self.parts_of.items():
                leaf = self.leaves[i]
                alike[parts, devices[i], leaf.dtype, leaf.half][i] = leaf
            self._groups[devices] = tuple(Group(leaves, key[0], key[1]) for key, leaves in alike.items())
        return self._groups[devices]

    def expected(self, devices: tuple[torch.device, ...]) -> Expected:
        """What gradients must be like for leaves on these devices."""
        if devices not in self._expected:
            places = [(device, leaf.dtype.is_complex) for leaf, device in zip(self.leaves, devices)]
            self._expected[devices] = Expected([leaf.shape for leaf in self.leaves], places)
        return self._expected[devices]

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.model.emptied(), self.leaves, self.members, self.slots, self.losses, self.dynamic)


@dataclass(frozen=True)
class Structure:
    """A layout as pytrees compare it: states of twin modules, or of other precisions, can be mapped together."""

    layout: Layout = field(compare=False)
    signature: Any = field(repr=False)

    @classmethod
    def of(cls, layout: Layout) -> "Structure":
        return cls(layout, (layout.paths, tuple(layout.members.items()), tuple(layout.slots.items()), layout.losses))

    def __repr__(self) -> str:
        return f"<{len(self.layout.leaves)} leaves in partitions {list(self.layout.members)}>"

    def __deepcopy__(self, memo: Any) -> "Structure":
        return replace(self)
