"""Tries a user's rule on a few numbers, for the mistakes that would otherwise give wrong updates in silence."""

from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._tensors import CPU, own_modes
from ._controls import Setting, read_hyper
from ._program import Part, Program


def check_rule(rule: Any, part: Part) -> None:
    name = type(rule).__name__
    if rule.role not in ("gradient", "optimizer", "weights") or rule.scope not in ("elementwise", "leaf"):
        raise TypeError(
            f'{name} needs the role "gradient", "optimizer" or "weights", and the scope "elementwise" or "leaf".'
        )
    with _torch.outside_transforms(), own_modes(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        values = torch.linspace(0.3, 9, 48, device=CPU).sin().view(2, 4, 6) * torch.logspace(-2, 1, 6, device=CPU)
        whole = _two_updates(rule, part, *values)
        if rule.scope == "leaf":
            return
        one_by_one = torch.stack([_two_updates(rule, part, *pair) for pair in values.flatten(1).t()[:, :, None]], -1)
        if not torch.allclose(whole.flatten(1), one_by_one.flatten(1), rtol=1e-3, atol=1e-6, equal_nan=True):
            raise TypeError(
                f"{name} is not elementwise: its results depend on a leaf's shape, on its other values or on random "
                'numbers. Fused, it would see many leaves as one. Declare `scope = "leaf"` in the class.'
            )


def _two_updates(rule: Any, part: Part, grad: Tensor, param: Tensor) -> Tensor:
    """The gradient, the change of the weights and (for an elementwise rule) the slots, stacked."""
    name, program = type(rule).__name__, Program((part,))
    setting = Setting.at(program, part.name, read_hyper(program, None), torch.tensor(1, device=CPU))
    h = {key: value.cpu() if isinstance(value, Tensor) else value for key, value in setting.values[0].items()}
    scalars = {key: torch.tensor(value, dtype=torch.float64, device=CPU) for key, value in rule.scalars().items()}
    slots, first = rule.slots(param), param
    for step in (1.0, 2.0):
        c = rule.coefficients(h | scalars | {"step": torch.tensor(step, dtype=torch.float64, device=CPU)})
        if odd := [key for key, value in c.items() if not isinstance(value, Tensor) or value.ndim]:
            raise TypeError(f"{name}.coefficients must give 0-d tensors, computed from `h`, but {odd[0]!r} is not one.")
        inputs = [grad, param, *slots.values()]
        before = [tensor.clone() for tensor in inputs]
        blank = (part.maths.rules + part.after_maths.rules)[0]
        try:
            result = blank.apply(grad, param, dict(slots), {key: value.float() for key, value in c.items()})
        except TypeError as error:
            error.add_note(f"In {name}.apply, hyperparameters come from `c`: those on `self` are None there.")
            raise
        if not all(torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in zip(inputs, before)):
            raise TypeError(f"{name}.apply changes its arguments in place. Return new tensors instead.")
        if not isinstance(result, tuple) or len(result) != 2 or set(result[1]) != set(slots):
            raise TypeError(f"{name}.apply must return a tensor and a dict with every slot: {list(slots)}.")
        value, slots = result
        grad, param = (value, param) if rule.role == "gradient" else (grad.clone(), value)
    if rule.scope == "leaf":
        return value
    if any(tensor.shape != first.shape or tensor.dtype != first.dtype for tensor in (value, *slots.values())):
        raise TypeError(
            f"{name} gives tensors of another shape or dtype than the weights'. For a number for each leaf use "
            '`scalars`. Otherwise declare `scope = "leaf"` in the class.'
        )
    return torch.stack([grad, param - first, *slots.values()])
