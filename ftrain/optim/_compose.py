"""Specs made of other specs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from .._messages import describe, listing
from .._selectors import Selector, check_selector
from ._program import Part, Program
from ._spec import Spec


def program_of(spec: Any, where: str) -> Program:
    if isinstance(spec, type) and issubclass(spec, Spec):
        raise TypeError(f"{where} is the class optim.{spec.__name__}. Call it: optim.{spec.__name__}(...).")
    if not isinstance(spec, Spec):
        raise TypeError(f"{where} must be a spec from ftrain.optim, such as optim.adamw(3e-4), not {describe(spec)}.")
    return spec._program()


@dataclass(frozen=True, init=False)
class chain(Spec):
    """Specs that run in order: what changes the gradients, then one optimizer or a `partition`.

    >>> spec = optim.chain(optim.clip_by_global_norm(1.0), optim.sgd(0.1))
    """

    specs: tuple[Spec, ...]

    def __init__(self, *specs: Spec) -> None:
        object.__setattr__(self, "specs", specs)
        self._program()

    def __repr__(self) -> str:
        return f"chain({', '.join(map(repr, self.specs))})"

    def _program(self) -> Program:
        if not self.specs:
            raise ValueError("A chain needs at least one spec.")
        head = Part()
        for position, spec in enumerate(self.specs, 1):
            program = program_of(spec, f"Stage {position} of the chain")
            (part, *_), name = program.parts, type(spec).__name__
            if head.optimizer:
                raise ValueError(
                    f"{name} comes after {type(head.optimizer).__name__}, which has already moved the weights. Put "
                    "clipping before the optimizer. For two optimizers, use optim.partition(..., overlap=True)."
                )
            if program.partitioned or part.frozen:
                if position < len(self.specs):
                    raise ValueError(f"{name} can only be the last stage of a chain. Move the later stages before it.")
                return replace(program, clips=head.clips + program.clips) if program.partitioned else program
            head = Part(clips=head.clips + part.clips, rules=head.rules + part.rules)
        return Program((head,))


@dataclass(frozen=True)
class frozen(Spec):
    """In a `partition`: leaves that are not trained. They keep their dtype, and are shared, never copied."""

    def _program(self) -> Program:
        return Program((Part(frozen=True),))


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
        self._program()

    def _program(self) -> Program:
        parts = []
        for name, entry in self.parts.items():
            if not isinstance(name, str) or not name:
                raise TypeError(f"A partition's name must be a string that isn't empty, not {name!r}.")
            if not isinstance(entry, tuple | list) or len(entry) != 2:
                raise TypeError(f"Partition {name!r} must be a pair (selector, spec), not {describe(entry)}.")
            check_selector(entry[0], f"partition {name!r}")
            program = program_of(entry[1], f"The spec of partition {name!r}")
            if program.partitioned:
                raise ValueError(f"Partition {name!r} holds another partition. List all the parts in a single one.")
            parts.append(replace(program.parts[0], name=name, selector=entry[0]))
        if len(rest := [part.name for part in parts if part.selector is ...]) > 1 and not self.overlap:
            raise ValueError(f"Only one partition can take the rest, but {listing(rest)} have the selector `...`.")
        return Program(tuple(parts), partitioned=True, overlap=self.overlap)
