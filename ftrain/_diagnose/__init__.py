"""`diagnose`: finds out why a step is skipped, or learns less than it should."""

from .examine import diagnose
from .report import Diagnosis

__all__ = ["Diagnosis", "diagnose"]
