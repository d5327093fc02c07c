"""Optimizers, as frozen dataclasses that describe an update and hold no state."""

from ._adam import adam, adamw
from ._clip import clip_by_global_norm
from ._compose import chain, frozen, partition
from ._protocol import apply_updates
from ._sgd import sgd
from ._spec import Spec

__all__ = ["Spec", "adam", "adamw", "apply_updates", "chain", "clip_by_global_norm", "frozen", "partition", "sgd"]
