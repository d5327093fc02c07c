"""Short runs with dropout, whose results the first release recorded in `runs.json` and `pickles.pt`.

Never record them again: a state draws the same random numbers in every release.
"""

import random

import numpy as np
import torch
from torch import nn

import ftrain
from ftrain import DynamicScale, Microbatches, make_train_step, optim, schedules

STEPS = 4


def wave(*shape, shift=0.0):
    """Values that no generator draws."""
    return torch.arange(torch.Size(shape).numel()).mul(0.7).add(shift).sin().view(shape)


def network(norm=nn.BatchNorm1d):
    model = nn.Sequential(nn.Linear(4, 6, bias=False), norm(6), nn.Tanh(), nn.Dropout(0.4), nn.Linear(6, 2))
    for k, param in enumerate(model.parameters()):
        param.data = wave(*param.shape, shift=k) / 2
    return model


def tensors():
    return {"w": wave(4, 3), "b": wave(3, shift=1)}


def module_loss(model, x):
    return (model(x).float() - 1).square().mean()


def tensor_loss(params, x):
    return (nn.functional.dropout(x @ params["w"] + params["b"], 0.4).float() - 1).square().mean()


def host_loss(model, x):
    return module_loss(model, x * (1 + random.random() + np.random.rand() + np.random.randn()))


def two_parts():
    rate = schedules.warmup(schedules.cosine(0.05, 0.0, 8), 2, start=0.01)
    return optim.partition({"a": ("0.*", optim.ema(optim.adamw(rate), 0.9)), "b": (..., optim.sgd(0.1, momentum=0.9))})


def clipped(spec):
    return optim.chain(optim.clip_by_global_norm(0.5), spec)


def layer_norm_network():
    return network(nn.LayerNorm)


SCALE = DynamicScale(256.0, growth_interval=2)
RUNS = {
    "module": (network, module_loss, clipped(optim.adamw(0.05)), {}),
    "module on torch.func": (network, module_loss, optim.adamw(0.05), {"autodiff": "func"}),
    "pytree": (tensors, tensor_loss, optim.sgd(0.1, momentum=0.9), {}),
    "pytree on autograd": (tensors, tensor_loss, optim.adam(0.05), {"autodiff": "autograd"}),
    "bf16, donated": (network, module_loss, clipped(two_parts()), {"precision": "bf16", "donate": True}),
    "fp16": (network, module_loss, two_parts(), {"precision": "fp16", "loss_scale": SCALE}),
    "two losses": (network, {"a": module_loss, "b": module_loss}, two_parts(), {}),
    "microbatches": (network, module_loss, optim.adamw(0.05), {}),
    "Python's and NumPy's generators": (network, host_loss, optim.sgd(0.05), {}),
    "sam": (network, module_loss, optim.sam(optim.sgd(0.1), 0.1), {}),
    "per example": (layer_norm_network, module_loss, optim.sgd(0.1), {"per_example": ftrain.ClipPerExample(0.5, 0.3)}),
    "whole leaves": (network, module_loss, optim.lamb(0.05), {}),
    "from_torch": (network, module_loss, optim.from_torch(torch.optim.RAdam, lr=0.05), {}),
    "jit=True": (layer_norm_network, module_loss, clipped(optim.adamw(0.05)), {"jit": True}),
}
PICKLED = ("pytree", "fp16", "two losses", "whole leaves", "from_torch")
"""The runs whose step and state were pickled halfway."""


def start(name):
    make_params, loss_fn, spec, options = RUNS[name]
    step = make_train_step(loss_fn, spec, **options)
    return step, step.init(make_params(), seed=7)


def advance(name, step, state, stop):
    """The state at step `stop`, and the infos on the way."""
    infos = []
    for k in range(int(state.step), stop):
        x = wave(6, 4, shift=k)
        state, info = step(state, Microbatches.split(x, 2) if name == "microbatches" else x)
        infos += info.values() if isinstance(info, dict) else [info]
    return state, infos


def values(state):
    """Every tensor of a state, by its path."""
    paths, leaves, _ = ftrain.tree.flatten_with_path(state)
    return {"/".join(map(str, path)): leaf.flatten().double().tolist() for path, leaf in zip(paths, leaves)}
