"""Restores the loss's arguments after a failed attempt, so that the retry sees what the first call saw."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from .._base import internals
from .._base.containers import OPAQUE, SavedItems

_MAX_OBJECTS = 256
"""How many containers and objects to save, outermost first. An argument may be a whole data set."""


def snapshot(args: Sequence[Any]) -> Callable[[], None]:
    """Save the RNG states, containers and attributes in `args`, but not iterators. Returns the undo function."""
    if set(map(type, args)) <= {torch.Tensor}:
        return _do_nothing
    undo: list[Callable[[], Any]] = []
    pending, seen = deque(args), set[int]()
    while pending and len(seen) < _MAX_OBJECTS:
        node = pending.popleft()
        if isinstance(node, (*OPAQUE, torch.Tensor)) or id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, torch.Generator):
            with internals.outside_transforms():
                undo.append(partial(node.set_state, node.get_state()))
        elif isinstance(node, np.random.Generator):
            undo.append(partial(setattr, node.bit_generator, "state", node.bit_generator.state))
        elif isinstance(node, np.random.RandomState):
            undo.append(partial(node.set_state, node.get_state()))
        elif type(node) is random.Random:
            undo.append(partial(node.setstate, node.getstate()))
        elif isinstance(node, dict | list | tuple | set | deque):
            if len(node) <= _MAX_OBJECTS:
                pending.extend(node.values() if isinstance(node, dict) else node)
                if not isinstance(node, tuple):
                    undo.append(SavedItems(node).restore)
        elif hasattr(node, "__dict__"):
            pending.append(vars(node))

    def restore() -> None:
        for action in undo:
            action()

    return restore


def _do_nothing() -> None:
    pass
