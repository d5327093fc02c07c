"""An optional loop over a loader, and the history that it keeps."""

from .history import History
from .run import fit

__all__ = ["History", "fit"]
