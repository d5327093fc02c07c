"""Printing a spec: its stages in the order in which they run, however they were nested."""

import dataclasses
from typing import Any

from .._display.short_repr import clipped, short_repr
from .._display.tables import Table
from .._optim_core.resolved import Partition, ResolvedSpec

PARTITIONS = 10
"""The most partitions to print."""


def arguments(spec: Any) -> dict[str, Any]:
    return {field.name: getattr(spec, field.name) for field in dataclasses.fields(spec) if field.repr}


def stages(partition: Partition) -> list[str]:
    """Format each stage of a partition as a constructor call, in the order in which they run."""
    rates = [getattr(rate, "__self__", rate) for rate in partition.rates]
    specs = [*[partition.sam] * bool(partition.sam), *partition.clips, *partition.rules, *rates, *partition.after]
    return ["frozen()"] if partition.frozen else [call(spec) for spec in specs]


def call(stage: Any) -> str:
    """Format a stage as a constructor call, omitting a wrapped spec and any default that is None, a bool or 0."""
    if not stage._has_plain_repr:
        return short_repr(stage)
    defaults = {field.name: field.default for field in dataclasses.fields(stage)}
    shown = [
        f"{name}={short_repr(value)}"
        for name, value in arguments(stage).items()
        if not hasattr(value, "_resolve") and not _is_trivial_default(value, defaults[name])
    ]
    return f"{type(stage).__name__}({', '.join(shown)})"


def _is_trivial_default(value: Any, default: Any) -> bool:
    if value is None or isinstance(value, bool):
        return value is default
    return all(isinstance(item, int | float) and item == 0 for item in (value, default))


def table(title: str, resolved: ResolvedSpec) -> Table:
    if not resolved.partitioned:
        return Table(f"{title}, in order of action", rows=[(text,) for text in stages(resolved.partitions[0])])
    rows = [("(all)", "", call(clip)) for clip in resolved.clips]
    for partition in resolved.partitions[:PARTITIONS]:
        selector = "the rest" if partition.selector is ... else clipped(short_repr(partition.selector), 48)
        for k, text in enumerate(stages(partition)):
            rows.append(("", "", text) if k else (clipped(partition.name, 32), selector, text))
    notes = [f"... and {len(resolved.partitions) - PARTITIONS:,} more partitions"] * (
        len(resolved.partitions) > PARTITIONS
    )
    notes += ["A leaf may be in several partitions, which apply in this order."] * resolved.overlap
    return Table(
        f"{title}: {len(resolved.partitions):,} partition{'s' * (len(resolved.partitions) > 1)}",
        ("partition", "selector", "stages, in order of action"),
        rows,
        notes,
    )
