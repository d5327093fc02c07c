"""Rows for the optimizers that torch.optim lacks, against optax and their published packages."""

import math

from ftrain import optim

from .rows_core import grouped
from .table import Case, from_optax


class ScheduleFree:
    """The schedulefree package, which counts by group: with one for each leaf, each has its own count."""

    def __init__(self, params, **options):
        from schedulefree import AdamWScheduleFree

        self.each = {param: AdamWScheduleFree([param], **options) for param in params.values()}
        for optimizer in self.each.values():
            optimizer.train()

    def step(self, closure):
        closure()
        for param, optimizer in self.each.items():
            if param.grad is not None:
                optimizer.step()


def prodigyopt(params, **options):
    from prodigyopt import Prodigy

    return Prodigy(params, **options)


def published_soap(params, max_precond_dim, **options):
    from pytorch_optimizer import SOAP

    return SOAP(params.values(), max_precondition_dim=max_precond_dim, **options)


def warmed_ademamix(optax):
    """With the paper's schedulers, over 30 steps."""
    from jax.numpy import exp, minimum
    from optax.contrib import ademamix

    done = lambda count: minimum((count + 1).astype(float) / 30, 1)
    start, end = math.log(0.7), math.log(0.99)
    beta3 = lambda count: exp(start * end / ((1 - done(count)) * end + done(count) * start))
    return ademamix(0.01, 0.7, 0.95, beta3, lambda count: 3 * done(count), 1e-4, weight_decay=0.1)


def masked_lars(optax):
    matrices = lambda leaf: leaf.ndim > 1
    return optax.lars(0.02, 0.1, matrices, 0.3, 1e-3, matrices, momentum=0.7, nesterov=True)


def is_vector(path, leaf):
    return leaf.ndim < 2


SCHEDULE_FREE = {"lr": 0.05, "betas": (0.8, 0.95), "eps": 1e-4, "weight_decay": 0.1}
SCHEDULE_FREE |= {"warmup_steps": 6, "r": 0.5, "weight_lr_power": 1.5}
PRODIGY = {"lr": 0.7, "betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 0.1, "d0": 1e-3, "d_coef": 0.8}
GUARDED = PRODIGY | {"beta3": 0.9, "decouple": False, "growth_rate": 1.2}
GUARDED |= {"use_bias_correction": True, "safeguard_warmup": True}
SOAP = {"lr": 0.02, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1, "shampoo_beta": 0.7}
SOAP |= {"precondition_frequency": 3, "max_precond_dim": 10}

CASES = [
    Case("lion", optim.lion(0.01, (0.8, 0.95), 0.2), from_optax(lambda o: o.lion(0.01, 0.8, 0.95, weight_decay=0.2))),
    Case(
        "adabelief",
        optim.adabelief(0.02, (0.8, 0.95), 1e-5, 0.1),
        from_optax(lambda optax: optax.adabelief(0.02, 0.8, 0.95, 1e-5, 1e-5, 0.1)),
    ),
    Case(
        "ademamix",
        optim.ademamix(0.01, (0.7, 0.95, 0.99), 3.0, 1e-4, 0.1, slow_warmup_steps=30),
        from_optax(warmed_ademamix),
    ),
    Case(
        "lamb",
        optim.lamb(0.04, (0.8, 0.95), 1e-4, 0.1, trust_coefficient=0.5),
        from_optax(lambda optax: optax.lamb(0.02, 0.8, 0.95, 1e-4, weight_decay=0.1)),
    ),
    Case(
        "lars",
        optim.lars(
            0.02, 0.7, 0.1, trust_coefficient=0.3, eps=1e-3, nesterov=True, no_decay=is_vector, no_trust=is_vector
        ),
        from_optax(masked_lars),
    ),
    Case("schedule_free_adamw", optim.schedule_free_adamw(**SCHEDULE_FREE), lambda p: ScheduleFree(p, **SCHEDULE_FREE)),
    Case("prodigy", optim.prodigy(**PRODIGY, no_decay="bias"), grouped(prodigyopt, **PRODIGY)),
    Case("prodigy guarded", optim.prodigy(**GUARDED), lambda params: prodigyopt(params.values(), **GUARDED)),
    # The oracle's QR is in float32, and it counts by group.
    Case("soap", optim.soap(**SOAP), lambda p: published_soap(p, **SOAP), tolerance=1e-5, late=False, on_host=True),
]
