"""A functional training step for PyTorch: pure, mixed-precision and fused."""

from . import optim, tree
from ._bind import bind, write_back
from ._loss_scale import DynamicScale
from ._precision import Policy
from ._state.train_state import TrainState
from ._step.info import Info
from ._step.step import TrainStep, make_train_step
from ._zero import Zero

__all__ = [
    "DynamicScale",
    "Info",
    "Policy",
    "TrainState",
    "TrainStep",
    "Zero",
    "bind",
    "make_train_step",
    "optim",
    "tree",
    "write_back",
]
