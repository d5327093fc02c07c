"""Stages of a chain that change the gradient on its way to the optimizer."""

from .adding import add_decayed_weights, trace
from .clipping import adaptive_grad_clip, clip_by_leaf_norm, clip_by_value
from .noise import add_noise
from .scaling import scale_by_adam, scale_by_rms, scale_by_trust_ratio

__all__ = [
    "adaptive_grad_clip",
    "add_decayed_weights",
    "add_noise",
    "clip_by_leaf_norm",
    "clip_by_value",
    "scale_by_adam",
    "scale_by_rms",
    "scale_by_trust_ratio",
    "trace",
]
