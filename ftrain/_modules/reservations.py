"""Which modules hold a state's tensors now, and for which thread."""

import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import nn

from .model import Model

active: list["Reservation"] = []
"""Oldest first."""
lock = threading.RLock()


class Reservation:
    """A thread's claim on a model's modules, while it is among `active`."""

    model: Model
    thread: int
    modules: Sequence[nn.Module]
    originals: list[dict[str, Any]]
    """The `__dict__` that each module gets back."""

    @cached_property
    def positions(self) -> dict[int, int]:
        """By the id of each module."""
        return {id(module): k for k, module in enumerate(self.modules)}

    def holds(self, model: Model) -> bool:
        if model is self.model:
            return bool(model.sites)
        return any(id(site.module) in self.positions for site in model.sites)


def is_bound(model: Model) -> bool:
    with lock:
        return bool(active) and any(reservation.holds(model) for reservation in active)


def check_this_thread_has(model: Model) -> bool:
    """Under `lock`: whether this thread has reserved any of the modules. Raises an error if another thread has."""
    threads = {reservation.thread for reservation in active if reservation.holds(model)}
    if threads - {threading.get_ident()}:
        raise RuntimeError(
            "Another thread has these modules in a step, in apply or in bind, and a module holds one set of weights at "
            "a time. Give that thread a copy: `with ftrain.bind(state) as model: twin = copy.deepcopy(model)`."
        )
    return bool(threads)
