"""Specs that extend an optimizer: EMA, Lookahead, Polyak averaging, SAM and layer-wise learning rates."""
