"""Schedules: frozen dataclasses that map the count of applied updates to a hyperparameter, using tensor ops."""

from ._compose import join, piecewise, warmup
from ._decays import exponential, inverse_sqrt
from ._phases import one_cycle, warmup_stable_decay
from ._plateau import reduce_on_plateau
from ._ramps import cosine, linear, polynomial
from ._restarts import cosine_restarts
from ._schedule import constant

__all__ = [
    "constant",
    "cosine",
    "cosine_restarts",
    "exponential",
    "inverse_sqrt",
    "join",
    "linear",
    "one_cycle",
    "piecewise",
    "polynomial",
    "reduce_on_plateau",
    "warmup",
    "warmup_stable_decay",
]
