"""The optimizers of torch.optim, beyond SGD and Adam."""

from .adagrad_family import adadelta, adagrad, rmsprop
from .adam_variants import adamax, nadam, radam
from .averaged import asgd
from .factored import adafactor
from .orthogonal import muon
from .quasi_newton import lbfgs
from .resilient import rprop
from .sparse import sparse_adam

__all__ = [
    "adadelta",
    "adafactor",
    "adagrad",
    "adamax",
    "asgd",
    "lbfgs",
    "muon",
    "nadam",
    "radam",
    "rmsprop",
    "rprop",
    "sparse_adam",
]
