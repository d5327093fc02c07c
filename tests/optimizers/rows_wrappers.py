"""Rows for the wrappers and for what follows the optimizer, against their papers' equations around torch.optim."""

import torch

from ftrain import optim

from .table import Case

SGD = {"lr": 0.05, "momentum": 0.8, "weight_decay": 0.1}
ADAMW = {"lr": 0.02, "betas": (0.8, 0.95)}


class Sam:
    def __init__(self, params, rho, adaptive=False):
        self.params, self.rho, self.adaptive = list(params), rho, adaptive
        self.inner = torch.optim.SGD(self.params, **SGD)

    @torch.no_grad()
    def step(self, closure):
        closure()
        origins = {p: p.clone() for p in self.params if p.grad is not None}
        sizes = {p: p.abs() if self.adaptive else 1 for p in origins}
        norm = torch.cat([(size * p.grad).flatten() for p, size in sizes.items()]).norm()
        for p, size in sizes.items():
            p += self.rho * size**2 * p.grad / norm
        closure()
        for p, origin in origins.items():
            p.copy_(origin)
        self.inner.step()


class Amended:
    """AdamW, then a clamp, then every `k` steps the meeting with the slow weights."""

    def __init__(self, params, bounds=None, k=None, alpha=None):
        self.inner, self.bounds, self.k, self.alpha = torch.optim.AdamW(params.values(), **ADAMW), bounds, k, alpha
        self.slow, self.count = {p: p.detach().clone() for p in params.values()}, 0

    @torch.no_grad()
    def step(self, closure):
        self.inner.step(closure)
        self.count += 1
        for p, slow in self.slow.items():
            if self.bounds:
                p.clamp_(*self.bounds)
            if self.k and self.count % self.k == 0:
                p.copy_(slow.lerp_(p, self.alpha))


def by_layer(params):
    rates = {"w": 0.002, "wide": 0.04, "bias": 0.01}
    return torch.optim.AdamW([{"params": [p], "lr": rates.get(name, 0.02)} for name, p in params.items()], **ADAMW)


adamw, sgd = optim.adamw(**ADAMW), optim.sgd(**SGD)
CASES = [
    Case("sam", optim.sam(sgd, 0.3), lambda params: Sam(params.values(), 0.3), needs_loss=True),
    Case("sam adaptive", optim.sam(sgd, 0.5, True), lambda params: Sam(params.values(), 0.5, True), needs_loss=True),
    Case("layerwise", optim.layerwise(adamw, {"w": 0.1, "w*": 2, "bias": 0.5}), by_layer),
    Case(
        "ema of lookahead",
        optim.ema(optim.lookahead(adamw, 4, 0.3), 0.9),
        lambda params: Amended(params, k=4, alpha=0.3),
        moves_unreached=True,
    ),
    Case(
        "clip_weights",
        optim.chain(adamw, optim.clip_weights(-0.5, 0.7)),
        lambda params: Amended(params, bounds=(-0.5, 0.7)),
    ),
]
