"""What a row of the conformance table is, and the problem that every row is run on."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from ftrain import optim

SHAPES = {"w": (6, 5), "wide": (3, 50), "late": (4, 4), "bias": (5,), "kernel": (3, 2, 2), "scalar": ()}
MATRICES = {name: shape for name, shape in SHAPES.items() if len(shape) == 2}


@dataclass(frozen=True)
class Case:
    name: str
    spec: optim.Spec
    oracle: Callable
    """From a dict of float64 parameters to an independent optimizer over them, with `step(closure)`."""
    tolerance: float = 1e-9
    """On the weights, after 50 steps in float64."""
    shapes: tuple = tuple(SHAPES.items())
    late: bool = True
    """Whether, for the oracle's sake, the leaf "late" may be reached on some steps only."""
    moves_unreached: bool = False
    """Whether something is meant to happen to a leaf that the loss doesn't reach."""
    needs_loss: bool = False
    """Whether it evaluates the loss itself."""
    on_host: bool = False
    """Whether it has to read values on the host."""


def from_torch_optim(name, cls, label="", **options):
    """A row for an optimizer that takes the arguments of `cls`. Change it further with `dataclasses.replace`."""
    return Case(
        f"{name} {label}".strip(), getattr(optim, name)(**options), lambda params: cls(params.values(), **options)
    )


def from_optax(build):
    """An oracle from `build(optax)`, run in float64 on each leaf alone, so that each has its own count."""

    class Oracle:
        def __init__(self, params):
            import jax  # it takes a second, which only these rows should pay
            import optax

            self.params, self.states, self.wide = params, {}, lambda: jax.enable_x64(True)
            transform = build(optax)
            self.init, self.update = jax.jit(transform.init), jax.jit(transform.update)

        def step(self, closure):
            closure()
            with self.wide():
                for name, param in self.params.items():
                    if param.grad is not None:
                        weights = param.detach().numpy().copy()
                        state = self.states[name] if name in self.states else self.init(weights)
                        update, self.states[name] = self.update(param.grad.numpy(), state, weights)
                        param.data += torch.from_numpy(np.array(update))

    return Oracle


def first_weights(case, dtype):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in case.shapes}


def loss(params, i, with_late=True):
    """Smooth, different at each step, and with gradients of several sizes."""
    total = 0
    for k, (name, param) in enumerate(params.items()):
        if with_late or name != "late":
            param = param.to(torch.promote_types(param.dtype, torch.float32))
            target, weight = (torch.tensor(array).to(param) for array in _terms(tuple(param.shape), k, i))
            total = total + 0.5**k * ((param - target).square() * weight + param.sin()).sum()
    return total


@functools.cache
def _terms(shape, k, i):
    place = np.arange(math.prod(shape), dtype=float).reshape(shape)
    return np.sin(place**2 + k) + 0.3 * np.cos(1.7 * i + place * (i % 7)), 1 + place % 3
