"""Optimizers, as frozen dataclasses that describe an update and hold no state."""

from ._adam import adam, adamw
from ._after import clip_weights, polyak
from ._classic.adafactor import adafactor
from ._classic.adagrad_family import adadelta, adagrad, rmsprop
from ._classic.adam_variants import adamax, nadam, radam
from ._classic.asgd import asgd
from ._classic.lbfgs import lbfgs
from ._classic.muon import muon
from ._classic.rprop import rprop
from ._classic.sparse_adam import sparse_adam
from ._clip import clip_by_global_norm
from ._compose import chain, frozen, partition
from ._from_torch import from_torch
from ._hyper import hyperparameter
from ._modern.adabelief import adabelief
from ._modern.ademamix import ademamix
from ._modern.lamb import lamb
from ._modern.lars import lars
from ._modern.lion import lion
from ._modern.prodigy import prodigy
from ._modern.schedule_free import schedule_free_adamw
from ._modern.soap import soap
from ._parts.adding import add_decayed_weights, trace
from ._parts.clipping import adaptive_grad_clip, clip_by_leaf_norm, clip_by_value
from ._parts.noise import add_noise
from ._parts.scaling import scale_by_adam, scale_by_rms, scale_by_trust_ratio
from ._protocol import apply_updates
from ._rule import Rule
from ._sgd import sgd
from ._spec import Spec
from ._wrappers.ema import ema
from ._wrappers.layerwise import layerwise
from ._wrappers.lookahead import lookahead
from ._wrappers.sam import sam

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
