"""Rows for the rest of torch.optim. Each has as many options on as it can: test_torch_optim.py tries the others."""

from dataclasses import replace

import torch

from ftrain import optim

from .table import MATRICES, Case, from_torch_optim

FLOAT32_SCALARS = 1e-6
"""torch keeps NAdam's `mu_product` and ASGD's `eta` and `mu` in float32, whatever the weights are."""


class SparseAdam(torch.optim.SparseAdam):
    """Given dense gradients, of which no value is 0."""

    def step(self, closure):
        closure()
        for param in self.param_groups[0]["params"]:
            param.grad = None if param.grad is None else param.grad.to_sparse()
        super().step()


ADAM = {"lr": 0.02, "betas": (0.7, 0.9), "eps": 1e-3}
NADAM = {"weight_decay": 0.1, "momentum_decay": 0.05, "decoupled_weight_decay": True}
RMSPROP = {"lr": 0.01, "alpha": 0.9, "eps": 1e-3, "weight_decay": 0.1, "momentum": 0.5, "centered": True}
ADAGRAD = {"lr": 0.1, "lr_decay": 0.05, "weight_decay": 0.1, "initial_accumulator_value": 0.3, "eps": 1e-3}
ADAFACTOR = {"lr": 0.2, "beta2_decay": -0.6, "eps": (0.05, 0.6), "d": 1.1, "weight_decay": 0.1}
ASGD = {"lr": 0.05, "lambd": 0.1, "alpha": 0.6, "t0": 2, "weight_decay": 0.1}
MUON = {"lr": 0.02, "weight_decay": 0.2, "momentum": 0.8, "ns_coefficients": (3.0, -3.2, 1.2), "ns_steps": 4}
LBFGS = {"lr": 0.3, "max_iter": 2, "history_size": 3}

CASES = [
    from_torch_optim("adamax", torch.optim.Adamax, **ADAM, weight_decay=0.1),
    replace(from_torch_optim("nadam", torch.optim.NAdam, **ADAM, **NADAM), tolerance=FLOAT32_SCALARS),
    from_torch_optim("radam", torch.optim.RAdam, **ADAM, weight_decay=0.1),
    from_torch_optim("rmsprop", torch.optim.RMSprop, **RMSPROP),
    from_torch_optim("adagrad", torch.optim.Adagrad, **ADAGRAD),
    from_torch_optim("adadelta", torch.optim.Adadelta, lr=0.7, rho=0.8, eps=1e-3, weight_decay=0.1),
    from_torch_optim("adafactor", torch.optim.Adafactor, **ADAFACTOR),
    from_torch_optim("rprop", torch.optim.Rprop, lr=0.03, etas=(0.4, 1.3), step_sizes=(0.005, 0.1)),
    replace(from_torch_optim("asgd", torch.optim.ASGD, **ASGD), tolerance=FLOAT32_SCALARS),
    replace(from_torch_optim("muon", torch.optim.Muon, **MUON), shapes=tuple(MATRICES.items())),
    replace(from_torch_optim("lbfgs", torch.optim.LBFGS, **LBFGS), needs_loss=True, on_host=True, moves_unreached=True),
    Case("sparse_adam", optim.sparse_adam(**ADAM), lambda params: SparseAdam(params.values(), **ADAM)),
]
