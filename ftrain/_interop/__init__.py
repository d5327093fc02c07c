"""Ways in from, and out to, code that was not written for ftrain."""

from .exporting import export_torch
from .floats import to_floats
from .importing import import_torch

__all__ = ["export_torch", "import_torch", "to_floats"]
