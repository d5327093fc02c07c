"""Rows for the parts of chains. A row has several, since each row costs a compilation."""

import math
from statistics import NormalDist

import torch

from ftrain import optim

from .table import Case, from_optax


class ClippedNoisySGD(torch.optim.SGD):
    """torch's clip on each leaf alone, then noise from the same hash in Python's integers, at the seed 7."""

    def __init__(self, params):
        super().__init__(params.values(), lr=0.05)

    def step(self, closure):
        closure()
        for leaf, param in enumerate(self.param_groups[0]["params"]):
            if param.grad is not None:
                count = self.state[param]["count"] = self.state[param].get("count", 0) + 1
                torch.nn.utils.clip_grad_norm_(param, 2.0)
                keys = [hashed(k, [0, 7, leaf, count, 0, 0]) for k in range(3)]
                normal = NormalDist(0, math.sqrt(0.3 / count**0.55))
                noise = [normal.inv_cdf((hashed(place, keys) + 0.5) / 2**24) for place in range(param.numel())]
                param.grad += param.new_tensor(noise).view_as(param)
        super().step()


def hashed(value, words):
    for word, multiplier in zip(words, [0x7FEB352D, 0x21F0AAAD, 0x735A2D97] * 2):
        value ^= word
        value = (value ^ value >> 16) * multiplier % 2**32
    return (value ^ value >> 15) >> 8


def outputs_first(optax, clipping, eps):
    """optax's adaptive clip, for weights laid out as torch does."""

    def clip(grad, param):
        axis = tuple(range(1, grad.ndim)) or None
        return optax.adaptive_grad_clip(clipping, eps, axis).update(grad, (), param)[0]

    return optax.stateless(clip)


CASES = [
    Case(
        "clip_by_value scale_by_adam add_decayed_weights",
        optim.chain(
            optim.clip_by_value(1.5),
            optim.scale_by_adam(0.7, 0.95, 1e-3, 1e-4, nesterov=True),
            optim.add_decayed_weights(0.1),
            optim.sgd(0.02),
        ),
        from_optax(
            lambda optax: optax.chain(
                optax.clip(1.5),
                optax.scale_by_adam(0.7, 0.95, 1e-3, 1e-4, nesterov=True),
                optax.add_decayed_weights(0.1),
                optax.sgd(0.02),
            )
        ),
    ),
    Case(
        "scale_by_rms trace",
        optim.chain(optim.scale_by_rms(0.8, 1e-3, 0.5, bias_correction=True), optim.trace(0.6, True), optim.sgd(0.01)),
        from_optax(
            lambda optax: optax.chain(
                optax.scale_by_rms(0.8, 1e-3, 0.5, bias_correction=True), optax.trace(0.6, True), optax.sgd(0.01)
            )
        ),
    ),
    Case(
        "adaptive_grad_clip scale_by_trust_ratio",
        optim.chain(optim.adaptive_grad_clip(0.9, 0.5), optim.scale_by_trust_ratio(0.4, 0.7, 0.1), optim.sgd(0.03)),
        from_optax(
            lambda optax: optax.chain(
                outputs_first(optax, 0.9, 0.5), optax.scale_by_trust_ratio(0.4, 0.7, 0.1), optax.sgd(0.03)
            )
        ),
    ),
    Case(
        "clip_by_leaf_norm add_noise",
        optim.chain(optim.clip_by_leaf_norm(2.0), optim.add_noise(0.3, 0.55, seed=7), optim.sgd(0.05)),
        ClippedNoisySGD,
    ),
]
