"""Maps a state's buffers and mutable attributes to their places in the modules."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._base import internals
from .._base.paths import join
from .model import Model, changed_after_init
from .mutable_value import MutableValue

OVERWRITTEN = "overwritten"
"""The key in `Model.caches` of the values that the attributes had before `write_back` first set them, by path."""


def with_ties(model: Model, buffers: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """The buffers by path, with each tied buffer under all its paths."""
    if not model.buffer_ties:
        return buffers
    return {path: buffers[first] for path, first in model.buffer_ties.items() if first in buffers} | dict(buffers)


def buffer_tables(model: Model, buffers: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """The buffers by the path of their module, and then by their name in it."""
    tables: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for path, buffer in with_ties(model, buffers).items():
        owner, _, name = path.rpartition(".")
        if isinstance(buffer, Tensor):
            tables[owner][name] = buffer
    return tables


def check_buffers_are_known(model: Model, buffers: Mapping[str, Tensor]) -> None:
    """Refuse a buffer that the user registered after `init`, and that is not among a state's `buffers`."""
    known = with_ties(model, buffers)
    for site in model.sites:
        for name in internals.buffer_table(site.module):
            if name not in site.buffer_names and join(site.path, name) not in known:
                raise changed_after_init(site, name, "registered as a buffer")


def attributes_for(model: Model, held: Mapping[str, MutableValue]) -> dict[str, MutableValue | None]:
    """The mutable attributes to give the modules for a state that holds `held`. None stands for no attribute.

    An early state may lack an attribute that `write_back` of a later one has since overwritten in the module.
    """
    overwritten = model.caches.get(OVERWRITTEN, {}).items()
    return {path: first and first.clone() for path, first in overwritten if path not in held} | dict(held)


def set_attribute(attributes: dict[str, Any], name: str, attribute: MutableValue | None) -> None:
    if attribute is None:
        attributes.pop(name, None)
    else:
        attributes[name] = attribute.value()
