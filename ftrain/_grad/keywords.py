"""A step's keyword arguments, which travel behind the positional ones so that they are copied and split alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any


@dataclass(frozen=True)
class Keywords:
    """The last argument, if any has a name. It has the names of those just before it."""

    names: tuple[str, ...]


def pack_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
    return (*args, *kwargs.values(), Keywords(tuple(kwargs))) if kwargs else args


def with_keywords(function: Callable[..., Any], args: Sequence[Any]) -> tuple[Callable[..., Any], Sequence[Any]]:
    """Undo `pack_arguments`: `function` with the keywords bound, and the positional arguments."""
    if not args or type(last := args[-1]) is not Keywords:
        return function, args
    start = len(args) - 1 - len(last.names)
    return partial(function, **dict(zip(last.names, args[start:]))), args[:start]


def refuse_keyword_batch(args: Sequence[Any], subject: str) -> None:
    """For a feature that takes the first argument for the batch."""
    if args and type(last := args[-1]) is Keywords and len(last.names) == len(args) - 1:
        raise TypeError(
            f"{subject} works on the step's first argument after the state, and this call has only keywords. Pass the "
            "batch as one argument, such as a dict."
        )
