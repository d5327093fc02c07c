"""A functional training step for PyTorch: pure, mixed-precision and fused."""

from . import optim, schedules, tree
from ._autodiff.per_example import ClipPerExample
from ._bind import bind, release, write_back
from ._checkpoint import Checkpoints, load, load_extra, save
from ._diagnose import Diagnosis, diagnose
from ._interop import export_torch, import_torch, to_floats
from ._loop import History, fit
from ._loss_scale import DynamicScale
from ._microbatches import Microbatches
from ._precision import Policy
from ._stack import member, stack
from ._state.train_state import TrainState
from ._step.info import Info
from ._step.step import TrainStep, make_train_step
from ._zero import Zero

__all__ = [
    "Checkpoints",
    "ClipPerExample",
    "Diagnosis",
    "DynamicScale",
    "History",
    "Info",
    "Microbatches",
    "Policy",
    "TrainState",
    "TrainStep",
    "Zero",
    "bind",
    "diagnose",
    "export_torch",
    "fit",
    "import_torch",
    "load",
    "load_extra",
    "make_train_step",
    "member",
    "optim",
    "release",
    "save",
    "schedules",
    "stack",
    "to_floats",
    "tree",
    "write_back",
]
