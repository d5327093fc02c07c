"""A functional training step for PyTorch: pure, mixed-precision and fused."""

from . import optim, schedules, tree
from ._autodiff.per_example import ClipPerExample
from ._checkpoint import *
from ._interop import *
from ._stack import *
from ._bind import bind, release, write_back
from ._loss_scale import DynamicScale
from ._microbatches import Microbatches
from ._precision import Policy
from ._state.train_state import TrainState
from ._step.info import Info
from ._step.step import TrainStep, make_train_step
from ._zero import Zero

__all__ = [
    "DynamicScale",
    "Info",
    "Microbatches",
    "Policy",
    "TrainState",
    "TrainStep",
    "Zero",
    "bind",
    "make_train_step",
    "optim",
    "release",
    "schedules",
    "tree",
    "write_back",
]
