"""Whole weights from a sharded state, outside a step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from .._state.layout import Layout
from .team import Team


def meet(layout: Layout, call: str) -> Team:
    """The ranks that hold the pieces of a state, once all of them have made this call."""
    places = list(layout.places.values())
    team = Team(next((place.mesh for place in places if not place.given), None), places)
    team.agree({"the call": call})
    return team


@contextmanager
def jointly(layout: Layout, call: str) -> Iterator[Team | None]:
    """For a block that every rank with a piece of the state runs. If it raises on one, it raises on all."""
    if not layout.places:
        yield None
        return
    team = meet(layout, call)
    with team.together():
        yield team
    team.agree({"the call": f"the end of {call}"})


def as_given(layout: Layout, weights: Sequence[Tensor], call: str) -> list[Tensor]:
    """Whole tensors, and DTensors where the user gave those. Every rank must call it if ftrain has sharded a leaf."""
    found = list(weights)
    if not all(place.given for place in layout.places.values()):
        meet(layout, call)
    for i, place in layout.places.items():
        found[i] = place.shown(weights[i]) if place.given else place.whole(weights[i])
    return found
