"""`chain`, `partition` and `frozen`: combining specs into one optimizer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from .._base.errors import describe, listing, unknown
from .._base.selectors import Selector, check_selector
from .._display.short_repr import short_repr, some
from .._optim_core.resolved import Partition, ResolvedSpec
from .._optim_core.stage import Stage
from ._spec import Spec, resolve_spec
from ._summary import PARTITIONS


@dataclass(frozen=True, init=False)
class chain(Spec):
    """Run specs in order: gradient transforms, then one optimizer or a `partition`, then constraints on the weights.

    Examples:
        >>> spec = optim.chain(optim.clip_by_global_norm(1.0), optim.sgd(0.1))
    """

    specs: tuple[Spec, ...]

    def __init__(self, *specs: Spec) -> None:
        object.__setattr__(self, "specs", specs)
        self._resolve()

    def __repr__(self) -> str:
        return f"chain({', '.join(map(repr, self.specs))})"

    def _resolve(self) -> ResolvedSpec:
        if not self.specs:
            raise ValueError("A chain needs at least one spec.")
        resolved = ResolvedSpec((Partition(),))
        for position, spec in enumerate(self.specs, 1):
            following, name = resolve_spec(spec, f"Stage {position} of the chain"), type(spec).__name__
            resolved = (
                _append_constraints(resolved, following, name)
                if _moves_weights(resolved)
                else _prepend_transforms(resolved, following, name)
            )
        for partition in resolved.partitions:
            for k, rule in enumerate(partition.rules, 1):
                if hasattr(rule, "_is_spike"):
                    raise ValueError(
                        f"{rule._kind()} reads the norm that a step computes first, so only clip_by_global_norm may "
                        "come before it. Move it to the head of the chain."
                    )
                rule._check_later_stages(partition.rules[k:])
        return resolved


def _moves_weights(resolved: ResolvedSpec) -> bool:
    return resolved.partitioned or any(
        partition.optimizer or partition.frozen or partition.after for partition in resolved.partitions
    )


def _prepend_transforms(first: ResolvedSpec, second: ResolvedSpec, name: str) -> ResolvedSpec:
    """Chain the gradient transforms of `first` in front of each trained partition of `second`."""
    (head,) = first.partitions
    if not head.stages:
        return second
    if not second.partitioned and any(partition.after and not partition.optimizer for partition in second.partitions):
        raise _before_optimizer_error(name)
    if not second.trained:
        raise ValueError(f"{name} takes no gradients, so nothing can come before it in a chain.")
    if second.partitioned and ((head.rules and second.clips) or any(rule.scope == "global" for rule in head.rules)):
        raise ValueError(
            "A clip_by_global_norm that spans partitions must come before every other stage. Move it to the head of "
            "the chain, or into each partition."
        )

    def prepend(partition: Partition) -> Partition:
        clips = () if second.partitioned else head.clips
        if head.rules:
            return replace(partition, clips=clips, rules=head.rules + partition.clips + partition.rules)
        return replace(partition, clips=clips + partition.clips)

    return replace(map_trained(second, prepend), clips=head.clips + second.clips if second.partitioned else ())


def _append_constraints(first: ResolvedSpec, second: ResolvedSpec, name: str) -> ResolvedSpec:
    """Chain the weight constraints of `second` after each trained partition of `first`."""
    tail = second.partitions[0]
    if not first.trained:
        raise ValueError(f"Nothing can follow frozen or polyak in a chain, but {name} does.")
    if not first.partitioned and not (head := first.partitions[0]).optimizer and second.trained and tail.rules:
        raise _before_optimizer_error(head.after[0]._kind())
    if second.partitioned or tail.rules or tail.clips or not tail.after:
        raise ValueError(
            f"{name} comes after the stage that moves the weights. What changes gradients goes before the optimizer, "
            "and only a constraint on the weights after it. For two optimizers, use optim.partition(..., overlap=True)."
        )
    return map_trained(first, lambda partition: append_rules(partition, tail.after))


def _before_optimizer_error(name: str) -> ValueError:
    return ValueError(f"{name} amends the weights that an optimizer has moved. Put it after the optimizer.")


def append_rules(partition: Partition, rules: tuple[Stage, ...]) -> Partition:
    """Append `rules` after the partition's optimizer. An EMA stays last, so that it averages the final weights."""
    for rule in rules:
        if partition.optimizer and not rule._only_watches:
            partition.optimizer._check_amendment(rule._kind())
    return replace(partition, after=tuple(sorted(partition.after + rules, key=lambda rule: rule._only_watches)))


def map_trained(resolved: ResolvedSpec, change: Callable[[Partition], Partition]) -> ResolvedSpec:
    """Apply `change` to each trained partition, leaving frozen partitions and Polyak targets as they are."""
    partitions = tuple(
        change(partition) if partition.name in resolved.trained else partition for partition in resolved.partitions
    )
    return replace(resolved, partitions=partitions)


@dataclass(frozen=True)
class frozen(Spec):
    """In a `partition`: leaves that are not trained. They keep their dtype, and are shared, never copied."""

    def _resolve(self) -> ResolvedSpec:
        return ResolvedSpec((Partition(frozen=True),))


@dataclass(frozen=True)
class partition(Spec):
    """Give different leaves different optimizers, like torch's parameter groups or `optax.multi_transform`.

    Args:
        parts: `{name: (selector, spec)}`. A selector is a glob over dotted paths, a list of globs, a predicate
            `(path, leaf) -> bool`, a pytree of bools, or `...` for every leaf that no other partition selects.
        overlap: Whether a leaf may be in several partitions. The partitions apply in order, with separate slots.

    Examples:
        >>> spec = optim.partition({"biases": ("*.bias", optim.adam(1e-3)), "rest": (..., optim.adamw(1e-3))})
    """

    parts: Mapping[str, tuple[Selector, Spec]]
    overlap: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.parts, Mapping) or not self.parts:
            raise ValueError("partition needs a dict {name: (selector, spec)} with at least one entry.")
        object.__setattr__(self, "parts", dict(self.parts))
        self._resolve()

    def __repr__(self) -> str:
        entries = (
            f"{short_repr(name)}: ({short_repr(selector)}, {spec!r})" for name, (selector, spec) in self.parts.items()
        )
        return f"partition({{{some(entries, len(self.parts), PARTITIONS)}}}{', overlap=True' * self.overlap})"

    def _resolve(self) -> ResolvedSpec:
        partitions = []
        for name, entry in self.parts.items():
            if not isinstance(name, str) or not name:
                raise TypeError(f"A partition's name must be a string that isn't empty, not {name!r}.")
            if not isinstance(entry, tuple | list) or len(entry) != 2:
                raise TypeError(f"Partition {name!r} must be a pair (selector, spec), not {describe(entry)}.")
            check_selector(entry[0], f"partition {name!r}")
            resolved = resolve_spec(entry[1], f"The spec of partition {name!r}")
            if resolved.partitioned:
                raise ValueError(f"Partition {name!r} holds another partition. List all the parts in a single one.")
            partitions.append(replace(resolved.partitions[0], name=name, selector=entry[0]))
        rest = [partition.name for partition in partitions if partition.selector is ...]
        if len(rest) > 1 and not self.overlap:
            raise ValueError(f"Only one partition can take the rest, but {listing(rest)} have the selector `...`.")
        resolved = ResolvedSpec(tuple(partitions), partitioned=True, overlap=self.overlap)
        for partition in partitions:
            source = partition.polyak_source
            if isinstance(source, str) and source not in resolved.trained and not set(source) & set("*?[."):
                raise unknown("trained partition", source, resolved.trained)
        return resolved
