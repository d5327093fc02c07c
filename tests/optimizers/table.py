"""What a row of the conformance table is, and the problem that every row is run on."""

from collections.abc import Callable
from dataclasses import dataclass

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


def first_weights(case, dtype):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in case.shapes}


def loss(params, i, with_late=True):
    """Smooth, different at each step, and with gradients of several sizes."""
    total = 0
    for k, (name, param) in enumerate(params.items()):
        if with_late or name != "late":
            param = param.to(torch.promote_types(param.dtype, torch.float32))
            place = torch.arange(param.numel(), dtype=param.dtype, device=param.device).view(param.shape)
            target = (place.square() + k).sin() + 0.3 * (1.7 * i + place * (i % 7)).cos()
            total = total + 0.5**k * ((param - target).square() * (1 + place % 3) + param.sin()).sum()
    return total
