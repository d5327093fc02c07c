"""A spec with its nesting resolved: the partitions, and for each the clips and rules in the order they run."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from typing import Any, NamedTuple

from torch import Tensor

from .._base.errors import listing
from .._base.paths import Index
from .._base.selectors import Selector, select, suggestion
from .fused_chain import STEP, FusedChain, in_state
from .stage import Stage

DEFAULT = "default"
"""The name of the only partition of a spec that has no `partition`."""


class Storage(NamedTuple):
    """What a state keeps for a partition. Two specs with the same storage can take each other's states."""

    slots: tuple[str, ...]
    """Shaped like the weights, and packed."""
    scalars: tuple[str, ...]
    """A number for each leaf."""
    unfused_rules: tuple[str, ...] = ()
    """If its rules are not all elementwise, their names. Its slots may then be anything, and nothing is packed."""

    def __repr__(self) -> str:
        return repr(list(self.unfused_rules or self.slots + self.scalars))


@dataclass(frozen=True, eq=False)
class Partition:
    """One partition. Its fields are in the order in which they act."""

    name: str = DEFAULT
    selector: Selector = ...
    sam: Any = None
    """The `sam` that wraps it."""
    clips: tuple[Any, ...] = ()
    """The `clip_by_global_norm`s that come first, and so cost no pass over the data."""
    rules: tuple[Stage, ...] = ()
    after: tuple[Stage, ...] = ()
    rates: tuple[Callable[[Index, Sequence[Tensor], Sequence[int]], dict[int, float]], ...] = ()
    """Each gives factors on the learning rate by leaf number, from all leaves and the numbers of this partition's."""
    frozen: bool = False
    polyak_source: str | None = None
    """For a Polyak target, the partition whose new weights its rule gets in place of a gradient."""

    @cached_property
    def optimizer(self) -> Stage | None:
        return next((rule for rule in self.rules if rule.role == "optimizer"), None)

    @cached_property
    def stages(self) -> tuple[Any, ...]:
        """Every spec in it that has hyperparameters."""
        return (*self.rules, *self.after, *self.clips, *([self.sam] if self.sam else []))

    @cached_property
    def fused(self) -> "FusedChain":
        return FusedChain.of(self.rules)

    @cached_property
    def fused_after(self) -> "FusedChain":
        return FusedChain.of(self.after)

    @cached_property
    def prefixed(self) -> tuple[tuple[str, Stage], ...]:
        """All its rules, each with the prefix of its slots."""
        return tuple(zip(self.fused.prefixes + self.fused_after.prefixes, self.rules + self.after))

    @cached_property
    def first_scalars(self) -> dict[str, float]:
        return {in_state(prefix, own): value for prefix, rule in self.prefixed for own, value in rule.scalars().items()}

    def first_slots(self, param: Tensor) -> Iterator[tuple[str, Tensor]]:
        """The slots that real weights start with. They may share memory with `param`, and with each other."""
        for prefix, rule in self.prefixed:
            for own, slot in rule.slots(param).items():
                yield in_state(prefix, own), slot

    @cached_property
    def storage(self) -> Storage:
        if any(rule.scope != "elementwise" for _, rule in self.prefixed):
            # With the slots that are known, since an sgd with momentum can't take the state of one without.
            slots = [f"({', '.join(own for own, _ in names)})" * bool(names) for names in self.fused.slots]
            kinds = [rule._kind() + own for rule, own in zip(self.rules, slots)]
            return Storage((), (), (*kinds, *(rule._kind() for rule in self.after)))
        return Storage(self.fused.slot_names + self.fused_after.slot_names, (STEP, *self.first_scalars))


@dataclass(frozen=True, eq=False)
class ResolvedSpec:
    """What a spec does."""

    partitions: tuple[Partition, ...]
    clips: tuple[Any, ...] = ()
    """Those that come before the partitions, and span them."""
    partitioned: bool = False
    overlap: bool = False

    @cached_property
    def kept(self) -> dict[str, Partition]:
        """The partitions that have master weights: all but the frozen ones."""
        return {partition.name: partition for partition in self.partitions if not partition.frozen}

    @cached_property
    def trained(self) -> dict[str, Partition]:
        """The partitions that take gradients, in order."""
        return {name: partition for name, partition in self.kept.items() if partition.polyak_source is None}

    def assign(self, index: Index, leaves: Sequence[Tensor], trainable: set[int]) -> dict[str, tuple[int, ...]]:
        """The numbers of the leaves that each kept partition takes."""
        taken = {
            partition.name: select(partition.selector, index, leaves, f"partition {partition.name!r}")
            for partition in self.partitions
            if partition.selector is not ...
        }
        rest = set(range(len(leaves))).difference(*taken.values())
        taken = {partition.name: taken.get(partition.name, rest) for partition in self.partitions}

        owners = {i: [name for name, numbers in taken.items() if i in numbers] for i in sorted(trainable)}
        frozen = set().union(*(taken[partition.name] for partition in self.partitions if partition.frozen))
        floating = {i for i, leaf in enumerate(leaves) if leaf.is_floating_point()}  # a target needn't require grad
        members = {
            name: tuple(sorted(taken[name] & (floating if partition.polyak_source else trainable) - frozen))
            for name, partition in self.kept.items()
        }
        shared = [i for i, names in owners.items() if len(names) > 1]
        if shared and not self.overlap:
            raise ValueError(
                f"{listing(' = '.join(index.names[i]) for i in shared)}: in more than one partition "
                f"({listing(owners[shared[0]])}). Narrow the selectors, use `...` for the rest, or pass overlap=True "
                "to apply each in turn."
            )
        for i in set(shared) - frozen:
            for name, other in permutations(owners[i], 2):
                if optimizer := self.kept[name].optimizer:
                    optimizer._check_amendment(f"Partition {other!r}, which also takes {index.paths[i]!r},")
        for partition in self.partitions:
            if not (
                taken[partition.name] or partition.selector is ... if partition.frozen else members[partition.name]
            ):
                raise self._empty(partition, index, taken[partition.name])
        if orphans := [index.paths[i] for i, names in owners.items() if not names]:
            raise ValueError(
                f"{listing(orphans)}: trainable, but in no partition. Widen a selector, or add a partition for the "
                "rest, such as `(..., optim.frozen())`."
            )
        for name, numbers in members.items():
            for _, rule in self.kept[name].prefixed:
                for i in numbers:
                    rule.check(index.paths[i], leaves[i])
        return members

    def _empty(self, partition: Partition, index: Index, matched: set[int]) -> ValueError:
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
        hint = "" if matched else suggestion(partition.selector, index)
        return ValueError(
            f"Partition {partition.name!r} has no trainable leaf: its selector {partition.selector!r} {cause}.{hint} "
            "Correct the selector, or remove the partition."
        )
