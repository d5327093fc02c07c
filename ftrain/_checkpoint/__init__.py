"""Checkpoints: one safetensors file for a state, written atomically and checked as it is read."""

from .files import load, load_extra, save
from .folder import Checkpoints

__all__ = ["Checkpoints", "load", "load_extra", "save"]
