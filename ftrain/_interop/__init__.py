"""Interoperation with plain PyTorch: its modules, optimizers and scalers, and loggers."""

from .exporting import export_torch
from .floats import to_floats
from .importing import import_torch

__all__ = ["export_torch", "import_torch", "to_floats"]
