"""Optimizers, as frozen dataclasses that describe an update and hold no state."""

from ._adam import adam, adamw
from ._after import clip_weights, polyak
from ._classic import adadelta, adafactor, adagrad, adamax, asgd, lbfgs, muon, nadam, radam, rmsprop, rprop, sparse_adam
from ._modern import adabelief, ademamix, lamb, lars, lion, prodigy, schedule_free_adamw, soap
from ._parts import adaptive_grad_clip, add_decayed_weights, add_noise, clip_by_leaf_norm, clip_by_value, scale_by_adam, scale_by_rms, scale_by_trust_ratio, trace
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
    "adabelief",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "adaptive_grad_clip",
    "add_decayed_weights",
    "add_noise",
    "ademamix",
    "apply_updates",
    "asgd",
    "chain",
    "clip_by_global_norm",
    "clip_by_leaf_norm",
    "clip_by_value",
    "clip_weights",
    "ema",
    "from_torch",
    "frozen",
    "hyperparameter",
    "lamb",
    "lars",
    "layerwise",
    "lbfgs",
    "lion",
    "lookahead",
    "muon",
    "nadam",
    "partition",
    "polyak",
    "prodigy",
    "radam",
    "rmsprop",
    "rprop",
    "sam",
    "scale_by_adam",
    "scale_by_rms",
    "scale_by_trust_ratio",
    "schedule_free_adamw",
    "sgd",
    "soap",
    "sparse_adam",
    "trace",
]
