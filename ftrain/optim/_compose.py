"""Specs made of other specs."""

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
    """Specs that run in order: what changes the gradients, then one optimizer or a `partition`, then what
    amends the weights.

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
                _amended(resolved, following, name) if _moves_weights(resolved) else _fed(resolved, following, name)
            )
        for part in resolved.partitions:
            for k, rule in enumerate(part.rules, 1):
                rule._check_later_stages(part.rules[k:])
        return resolved


def _moves_weights(resolved: ResolvedSpec) -> bool:
    return resolved.partitioned or any(part.optimizer or part.frozen or part.after for part in resolved.partitions)


def _fed(first: ResolvedSpec, second: ResolvedSpec, name: str) -> ResolvedSpec:
    """`second`, on the gradients that `first` has changed."""
    (head,) = first.partitions
    if not head.stages:
        return second
    if not second.partitioned and any(part.after and not part.optimizer for part in second.partitions):
        raise _too_early(name)
    if not second.trained:
        raise ValueError(f"{name} takes no gradients, so nothing can come before it in a chain.")
    if second.partitioned and ((head.rules and second.clips) or any(rule.scope == "global" for rule in head.rules)):
        raise ValueError(
            "A clip_by_global_norm that spans partitions must come before every other stage. Move it to the head of "
            "the chain, or into each partition."
        )

    def feed(part: Partition) -> Partition:
        clips = () if second.partitioned else head.clips
        if head.rules:
            return replace(part, clips=clips, rules=head.rules + part.clips + part.rules)
        return replace(part, clips=clips + part.clips)

    return replace(each_trained(second, feed), clips=head.clips + second.clips if second.partitioned else ())


def _amended(first: ResolvedSpec, second: ResolvedSpec, name: str) -> ResolvedSpec:
    """`first`, with the weights that it has moved amended by `second`."""
    tail = second.partitions[0]
    if not first.trained:
        raise ValueError(f"Nothing can follow frozen or polyak in a chain, but {name} does.")
    if not first.partitioned and not (head := first.partitions[0]).optimizer and second.trained and tail.rules:
        raise _too_early(head.after[0]._kind())
    if second.partitioned or tail.rules or tail.clips or not tail.after:
        raise ValueError(
            f"{name} comes after the stage that moves the weights. What changes gradients goes before the optimizer, "
            "and only a constraint on the weights after it. For two optimizers, use optim.partition(..., overlap=True)."
        )
    return each_trained(first, lambda part: followed_by(part, tail.after))


def _too_early(name: str) -> ValueError:
    return ValueError(f"{name} amends the weights that an optimizer has moved. Put it after the optimizer.")


def followed_by(part: Partition, rules: tuple[Stage, ...]) -> Partition:
    """With more rules after the optimizer. An average stays last, so that it is of the weights that the step gives."""
    for rule in rules:
        if part.optimizer and not rule._only_watches:
            part.optimizer._check_amendment(rule._kind())
    return replace(part, after=tuple(sorted(part.after + rules, key=lambda rule: rule._only_watches)))


def each_trained(resolved: ResolvedSpec, change: Callable[[Partition], Partition]) -> ResolvedSpec:
    parts = tuple(change(part) if part.name in resolved.trained else part for part in resolved.partitions)
    return replace(resolved, partitions=parts)


@dataclass(frozen=True)
class frozen(Spec):
    """In a `partition`: leaves that are not trained. They keep their dtype, and are shared, never copied."""

    def _resolve(self) -> ResolvedSpec:
        return ResolvedSpec((Partition(frozen=True),))


@dataclass(frozen=True)
class partition(Spec):
    """Several optimizers, each over the leaves that its selector takes.

    Args:
        parts: `{name: (selector, spec)}`. A selector is a glob over dotted paths, a list of globs, a predicate
            `(path, leaf) -> bool`, a pytree of bools, or `...` for every leaf that no other partition takes.
        overlap: Whether a leaf may be in several partitions. They then apply in order, each with its own slots.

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
        parts = []
        for name, entry in self.parts.items():
            if not isinstance(name, str) or not name:
                raise TypeError(f"A partition's name must be a string that isn't empty, not {name!r}.")
            if not isinstance(entry, tuple | list) or len(entry) != 2:
                raise TypeError(f"Partition {name!r} must be a pair (selector, spec), not {describe(entry)}.")
            check_selector(entry[0], f"partition {name!r}")
            resolved = resolve_spec(entry[1], f"The spec of partition {name!r}")
            if resolved.partitioned:
                raise ValueError(f"Partition {name!r} holds another partition. List all the parts in a single one.")
            parts.append(replace(resolved.partitions[0], name=name, selector=entry[0]))
        if len(rest := [part.name for part in parts if part.selector is ...]) > 1 and not self.overlap:
            raise ValueError(f"Only one partition can take the rest, but {listing(rest)} have the selector `...`.")
        resolved = ResolvedSpec(tuple(parts), partitioned=True, overlap=self.overlap)
        for part in parts:
            if part.polyak_source is not None and part.polyak_source not in resolved.trained:
                raise unknown("trained partition", part.polyak_source, resolved.trained)
        return resolved
