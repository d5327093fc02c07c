"""Optimizers that torch.optim lacks."""

from ._adabelief import adabelief
from ._ademamix import ademamix
from ._lamb import lamb
from ._lars import lars
from ._lion import lion
from ._prodigy import prodigy
from ._schedule_free import schedule_free_adamw
from ._soap import soap

__all__ = ["adabelief", "ademamix", "lamb", "lars", "lion", "prodigy", "schedule_free_adamw", "soap"]
