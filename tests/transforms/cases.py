"""What the tests of the transforms share."""

import torch
from torch import nn
from torch.testing import assert_close

import ftrain
from ftrain import tree

TOLERANCES = {"fp32": 1e-5, "bf16": 2e-2, "fp16": 3e-3}


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 2))


def regression(model, batch):
    x, y = batch
    return (model(x).float() - y).square().mean()


def rows(*shape):
    return torch.randn(*shape, 4), torch.randn(*shape, 2)


def assert_members_equal_solo_runs(call, states, *inputs, steps=2, tolerance=1e-5, **options):
    """`call(state, *inputs)` under vmap, and for each member by itself. Gives the last stack and its infos."""
    stack = ftrain.stack(states)
    for _ in range(steps):
        stack, infos = torch.func.vmap(call, **options)(stack, *inputs)
    for k, state in enumerate(states):
        for _ in range(steps):
            state, info = call(state, *ftrain.member(inputs, k) if inputs else ())
        together = tree.leaves(ftrain.member((stack, infos), k))
        assert_close(together, tree.leaves((state, info)), rtol=tolerance, atol=tolerance, equal_nan=True)
    return stack, infos


def by_loop(loss, model, batch):
    """Each example's gradient from plain autograd, stacked, by name."""
    names, params = zip(*model.named_parameters())
    examples = zip(*(column.split(1) for column in batch))
    grads = [torch.autograd.grad(loss(model, example), params) for example in examples]
    return dict(zip(names, map(torch.stack, zip(*grads))))
