"""Optimizers, as frozen dataclasses that describe an update and hold no state."""

from ._adam import adam, adamw
from ._after import clip_weights, polyak
from ._classic import *  # noqa: F403
from ._modern import *  # noqa: F403
from ._parts import *  # noqa: F403
from ._clip import clip_by_global_norm
from ._compose import chain, frozen, partition
from ._from_torch import from_torch
from ._hyper import hyperparameter
from ._protocol import apply_updates
from ._rule import Rule
from ._sgd import sgd
from ._spec import Spec
from ._wrappers import ema, layerwise, lookahead, sam

__all__ = [
    "Rule",
    "Spec",
    "adam",
    "adamw",
    "apply_updates",
    "chain",
    "clip_by_global_norm",
    "clip_weights",
    "ema",
    "from_torch",
    "frozen",
    "hyperparameter",
    "layerwise",
    "lookahead",
    "partition",
    "polyak",
    "sam",
    "sgd",
]
