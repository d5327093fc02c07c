"""Whole weights from a sharded state, outside a step."""

from collections.abc import Sequence

from torch import Tensor

from .._state.layout import Layout
from .team import Team


def meet(layout: Layout, call: str) -> Team:
    """The ranks that hold the pieces of a state, once all of them have made this call."""
    places = list(layout.places.values())
    team = Team(next((place.mesh for place in places if not place.given), None), places)
    team.agree({"the call": call})
    return team


def as_given(layout: Layout, weights: Sequence[Tensor], call: str) -> list[Tensor]:
    """Whole tensors, and DTensors where the user gave those. Every rank must call it if ftrain has sharded a leaf."""
    found = list(weights)
    if not all(place.given for place in layout.places.values()):
        meet(layout, call)
    for i, place in layout.places.items():
        found[i] = place.shown(weights[i]) if place.given else place.whole(weights[i])
    return found
