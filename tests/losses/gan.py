"""A small GAN, and the plain loop that a step with a shared generator pass must match."""

import torch
from torch import nn
from torch.nn.functional import softplus

from ftrain import optim


def gan(dropout=0.0):
    gen = nn.Sequential(nn.Linear(3, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(dropout), nn.Tanh(), nn.Linear(8, 4))
    disc = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
    return nn.ModuleDict({"gen": gen, "disc": disc})


def generate(nets, real):
    return nets["gen"](real[:, :3].flip(0))


def disc_loss(nets, fake, real):
    return (softplus(nets["disc"](fake).float()) + softplus(-nets["disc"](real).float())).mean()


def gen_loss(nets, fake, real):
    return softplus(-nets["disc"](fake).float()).mean()


def r1_penalty(nets, fake, real):
    real = real.detach().requires_grad_()
    (slope,) = torch.autograd.grad(nets["disc"](real).tanh().sum(), real, create_graph=True)
    return slope.square().sum(1).mean()


LOSSES = {"disc": disc_loss, "gen": gen_loss}


def sgds(*names, lr=0.1, **options):
    return optim.partition({name: (f"{name}*", optim.sgd(lr, **options)) for name in names})


def plain_step(nets, parts, losses=LOSSES, shared=generate, lr=0.1):
    """One SGD step for each loss on the mean over `parts`. The shared graphs keep the weights that it began with."""
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        results = [shared(nets, part) for part in parts]
    for key, loss in losses.items():
        params = [p for name in (key if isinstance(key, tuple) else [key]) for p in nets[name].parameters()]
        value = sum(loss(nets, result, part) for result, part in zip(results, parts)) / len(parts)
        for param, grad in zip(params, torch.autograd.grad(value, params, retain_graph=True, allow_unused=True)):
            param.data -= 0 if grad is None else lr * grad
