"""Summarizes thousands of dotted paths as a few glob-like patterns."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple, TypeAlias

_NUMBER = re.compile(r"([0-9]+)")

Name: TypeAlias = tuple[str, ...]
"""One component of a dotted path, split into text at the even indices and numbers at the odd ones."""


class Line(NamedTuple):
    pattern: str
    members: list[int]
    """The indices of the paths that the pattern covers."""


def outline(paths: Sequence[str], sizes: Sequence[int], most: int, kinds: Sequence[Hashable] = ()) -> list[Line]:
    """Group the paths into at most `most` patterns. The branches with the largest `sizes` get the most detail.

    Each path is in exactly one line. Braces list exactly the numbers that occur, as in a shell. A `*` stands for
    whatever else differs. If lines are left over, paths that differ only in their numbers are split by their `kinds`.

    Examples:
        >>> paths = [f"h.{k}.{name}" for k in range(12) for name in ("mlp.weight", "mlp.bias", "norm.weight")]
        >>> [line.pattern for line in outline(paths, [1] * 36, 2)]
        ['h.{0..11}.mlp.*', 'h.{0..11}.norm.weight']
    """
    if len(paths) <= most:
        return [Line(path, [i]) for i, path in enumerate(paths)]
    names = [[tuple(_NUMBER.split(name)) for name in path.split(".")] for path in paths]
    forms = [tuple(name[::2] for name in components) for components in names]

    def size(group: list[int]) -> int:
        return sum(sizes[i] for i in group)

    everything = list(range(len(paths)))
    waiting, rest = _branches(everything, forms, ()), []
    groups: list[list[int]] = []
    if len(waiting) > most:
        waiting.sort(key=size, reverse=True)
        waiting, rest = waiting[: most - 1], [i for group in waiting[most - 1 :] for i in group]
    while waiting:
        waiting.remove(group := max(waiting, key=size))
        branches = _branches(group, forms, kinds)
        if 1 < len(branches) <= most - len(waiting) - len(groups) - bool(rest):
            waiting += branches
        else:
            groups.append(group)
    lines = [Line(_pattern([names[i] for i in group]), group) for group in sorted(groups)]
    if rest:
        lines.append(Line("... and the rest" if lines else _pattern(names), sorted(rest)))
    return lines


def _branches(group: list[int], forms: Sequence[tuple[Name, ...]], kinds: Sequence[Hashable]) -> list[list[int]]:
    """Split a group at the first component that differs by more than its numbers, or if none does, by kind."""
    depth, found = _common_prefix_length([forms[i] for i in group]), defaultdict(list)
    by_kind = kinds and all(len(forms[i]) == depth for i in group)
    for i in group:
        found[kinds[i] if by_kind else forms[i][depth : depth + 1]].append(i)
    return list(found.values())


def _common_prefix_length(forms: Sequence[Sequence[Name]]) -> int:
    """The length of the common prefix of `forms`."""
    return next((k for k, column in enumerate(zip(*forms)) if len(set(column)) > 1), min(map(len, forms)))


def _pattern(paths: list[list[Name]]) -> str:
    forms = [tuple(name[::2] for name in path) for path in paths]
    head = _common_prefix_length(forms)
    if len(set(forms)) > 1:
        tail = _common_prefix_length([form[head:][::-1] for form in forms])
        # A path that is only the common prefix and suffix would not match a star between two dots.
        if any(len(path) == head + tail for path in paths):
            head, tail = (head, tail - 1) if tail else (head - 1, 0)
        paths = [[*path[:head], ("*",), *path[len(path) - tail :]] for path in paths]
    rows = {tuple(token for name in path for token in (".", *name))[1:] for path in paths}
    columns = [set(column) for column in zip(*rows)]
    is_product = prod(map(len, columns)) == len(rows)
    return "".join(
        min(choices) if len(choices) == 1 else _braces(choices) if is_product else "*" for choices in columns
    )


def _braces(numbers: set[str]) -> str:
    ordered = sorted(numbers, key=lambda text: (len(text), text))
    if len(ordered) > 2 and all(len(text) < 10 and text == str(int(text)) for text in ordered):
        strides = {int(b) - int(a) for a, b in pairwise(ordered)}
        if strides == {1}:
            return f"{{{ordered[0]}..{ordered[-1]}}}"
        if len(strides) == 1 and len(ordered) > 4:
            return f"{{{ordered[0]}..{ordered[-1]}..{strides.pop()}}}"
    return f"{{{','.join(ordered)}}}" if len(ordered) <= 6 else "*"
