"""Specs that add something to another: an average, slow weights, a sharper gradient, rates by layer."""

from ._ema import ema
from ._layerwise import layerwise
from ._lookahead import lookahead
from ._sam import sam

__all__ = ["ema", "layerwise", "lookahead", "sam"]
