"""Collectives on a sharded state outside a step: barriers, and all-gathering the full weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from .._state.layout import Layout
from .process_groups import ProcessGroups


def barrier(layout: Layout, call: str) -> ProcessGroups:
    """Wait until every rank with a shard of the state has reached `call`, and return their process groups."""
    shard_specs = list(layout.shard_specs.values())
    process_groups = ProcessGroups(
        next((shard_spec.mesh for shard_spec in shard_specs if not shard_spec.given), None), shard_specs
    )
    process_groups.check_in_sync({"the call": call})
    return process_groups


@contextmanager
def on_all_ranks(layout: Layout, call: str) -> Iterator[ProcessGroups | None]:
    """Wrap code that every rank with a shard of the state runs. An error on one rank is raised on all ranks."""
    if not layout.shard_specs:
        yield None
        return
    process_groups = barrier(layout, call)
    with process_groups.propagate_errors():
        yield process_groups
    process_groups.check_in_sync({"the call": f"the end of {call}"})


def full_weights(layout: Layout, weights: Sequence[Tensor], call: str) -> list[Tensor]:
    """The weights in the form that the user gave: full tensors, or DTensors for leaves that were DTensors.

    If ftrain has sharded any leaf, this is a collective, which every rank must call.
    """
    gathered = list(weights)
    if not all(shard_spec.given for shard_spec in layout.shard_specs.values()):
        barrier(layout, call)
    for i, shard_spec in layout.shard_specs.items():
        gathered[i] = shard_spec.as_dtensor(weights[i]) if shard_spec.given else shard_spec.full_tensor(weights[i])
    return gathered
