"""Puts the loss's arguments back after a failed attempt, so that the second call sees what the first did."""

import random
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from .. import _torch
from .._tensors import OPAQUE

_MOST = 256
"""The containers and objects to look at, outermost first: an argument may be a whole data set."""


def remember(args: Sequence[Any]) -> Callable[[], None]:
    """A function that restores the generators, containers and attributes in `args`. It can't rewind an iterator."""
    undo: list[Callable[[], Any]] = []
    pending, seen = deque(args), set[int]()
    while pending and len(seen) < _MOST:
        node = pending.popleft()
        if isinstance(node, (*OPAQUE, torch.Tensor)) or id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, torch.Generator):
            with _torch.outside_transforms():
                undo.append(partial(node.set_state, node.get_state()))
        elif isinstance(node, np.random.Generator):
            undo.append(partial(setattr, node.bit_generator, "state", node.bit_generator.state))
        elif isinstance(node, np.random.RandomState):
            undo.append(partial(node.set_state, node.get_state()))
        elif type(node) is random.Random:
            undo.append(partial(node.setstate, node.getstate()))
        elif isinstance(node, dict | list | tuple):
            if len(node) <= _MOST:
                pending.extend(node.values() if isinstance(node, dict) else node)
                if type(node) in (dict, list):
                    undo.append(partial(_refill, node, node.copy()))  # type: ignore[union-attr]
        elif hasattr(node, "__dict__"):
            pending.append(vars(node))

    def rewind() -> None:
        for action in undo:
            action()

    return rewind


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(items)
