"""Checkpoints: one safetensors file for a state, written atomically and checked as it is read."""

from .folder import Checkpoints
from .loading import load, load_extra
from .saving import save

__all__ = ["Checkpoints", "load", "load_extra", "save"]
