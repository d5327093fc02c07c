"""How a spec prints: its stages in the order in which they act, whatever the nesting that made them."""

import dataclasses
from typing import Any

from .._brief import brief, clipped
from .._tables import Table
from ._program import Part, Program

PARTITIONS = 10


def arguments(spec: Any) -> dict[str, Any]:
    return {field.name: getattr(spec, field.name) for field in dataclasses.fields(spec) if field.repr}


def stages(part: Part) -> list[str]:
    """Each as a call."""
    rates = [getattr(rate, "__self__", rate) for rate in part.rates]
    specs = [*[part.ascent] * bool(part.ascent), *part.clips, *part.rules, *rates, *part.after]
    return ["frozen()"] if part.frozen else [call(spec) for spec in specs]


def call(stage: Any) -> str:
    """Without the spec that it wraps, and without the flags and zeros that were left at their defaults."""
    if not stage._has_plain_repr:
        return brief(stage)
    defaults = {field.name: field.default for field in dataclasses.fields(stage)}
    shown = [
        f"{name}={brief(value)}"
        for name, value in arguments(stage).items()
        if not hasattr(value, "_program") and not _is_idle(value, defaults[name])
    ]
    return f"{type(stage).__name__}({', '.join(shown)})"


def _is_idle(value: Any, default: Any) -> bool:
    if value is None or isinstance(value, bool):
        return value is default
    return all(isinstance(own, int | float) and own == 0 for own in (value, default))


def table(title: str, program: Program) -> Table:
    if not program.partitioned:
        return Table(f"{title}, in order of action", rows=[(text,) for text in stages(program.parts[0])])
    rows = [("(all)", "", call(clip)) for clip in program.clips]
    for part in program.parts[:PARTITIONS]:
        selector = "the rest" if part.selector is ... else clipped(brief(part.selector), 48)
        for k, text in enumerate(stages(part)):
            rows.append(("", "", text) if k else (clipped(part.name, 32), selector, text))
    notes = [f"... and {len(program.parts) - PARTITIONS:,} more partitions"] * (len(program.parts) > PARTITIONS)
    notes += ["A leaf may be in several partitions, which apply in this order."] * program.overlap
    return Table(
        f"{title}: {len(program.parts):,} partition{'s' * (len(program.parts) > 1)}",
        ("partition", "selector", "stages, in order of action"),
        rows,
        notes,
    )
