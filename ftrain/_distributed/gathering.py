"""Whole weights from a sharded state, outside a step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from .._state.layout import Layout
from .process_groups import ProcessGroups


def barrier(layout: Layout, call: str) -> ProcessGroups:
    """The ranks that hold the pieces of a state, once all of them have made this call."""
    shard_specs = list(layout.shard_specs.values())
    process_groups = ProcessGroups(
        next((shard_spec.mesh for shard_spec in shard_specs if not shard_spec.given), None), shard_specs
    )
    process_groups.agree({"the call": call})
    return process_groups


@contextmanager
def jointly(layout: Layout, call: str) -> Iterator[ProcessGroups | None]:
    """For a block that every rank with a piece of the state runs. If it raises on one, it raises on all."""
    if not layout.shard_specs:
        yield None
        return
    process_groups = barrier(layout, call)
    with process_groups.together():
        yield process_groups
    process_groups.agree({"the call": f"the end of {call}"})


def as_given(layout: Layout, weights: Sequence[Tensor], call: str) -> list[Tensor]:
    """Whole tensors, and DTensors where the user gave those. Every rank must call it if ftrain has sharded a leaf."""
    found = list(weights)
    if not all(shard_spec.given for shard_spec in layout.shard_specs.values()):
        barrier(layout, call)
    for i, shard_spec in layout.shard_specs.items():
        found[i] = shard_spec.as_dtensor(weights[i]) if shard_spec.given else shard_spec.full_tensor(weights[i])
    return found
