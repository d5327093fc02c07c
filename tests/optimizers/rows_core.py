"""Rows for SGD and Adam."""

import torch

from ftrain import optim

from .table import Case, from_torch_optim


def grouped(cls, **options):
    """With no decay on the leaf "bias"."""

    def build(params):
        rest = [param for name, param in params.items() if name != "bias"]
        return cls([{"params": rest}, {"params": [params["bias"]], "weight_decay": 0.0}], **options)

    return build


class UncorrectedAdamW(torch.optim.Optimizer):
    """Apex's FusedAdam with bias_correction=False, from its equations."""

    def __init__(self, params):
        super().__init__(params.values(), {})

    def step(self, closure):
        closure()
        for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            state = self.state[p]
            state["m"] = 0.8 * state.get("m", 0) + 0.2 * p.grad
            state["v"] = 0.95 * state.get("v", 0) + 0.05 * p.grad**2
            p.data -= 0.02 * (state["m"] / (state["v"].sqrt() + 1e-6) + 0.1 * p.data)


CASES = [
    from_torch_optim("sgd", torch.optim.SGD, lr=0.05, momentum=0.8, dampening=0.3, weight_decay=0.1),
    from_torch_optim("sgd", torch.optim.SGD, "nesterov", lr=1e-4, momentum=0.8, nesterov=True, maximize=True),
    from_torch_optim("adam", torch.optim.Adam, lr=0.02, betas=(0.7, 0.9999), eps=1e-3, weight_decay=0.1),
    from_torch_optim("adam", torch.optim.Adam, "amsgrad", lr=0.02, betas=(0.7, 0.8), amsgrad=True, maximize=True),
    Case(
        "adamw no_decay",
        optim.adamw(0.02, weight_decay=0.3, no_decay="bias"),
        grouped(torch.optim.AdamW, lr=0.02, weight_decay=0.3),
    ),
    Case("adamw uncorrected", optim.adamw(0.02, (0.8, 0.95), 1e-6, 0.1, bias_correction=False), UncorrectedAdamW),
    Case(
        "from_torch NAdam",
        optim.from_torch(torch.optim.NAdam, lr=0.02, weight_decay=0.1),
        lambda params: torch.optim.NAdam(params.values(), lr=0.02, weight_decay=0.1),
        on_host=True,
    ),
]
