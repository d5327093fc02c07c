"""The weighted mean of a loss and its gradients over microbatches."""

import math
from collections.abc import Callable, Sequence
from itertools import repeat
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .._base.errors import describe
from .._base.modes import is_transformed
from .._base.tensors import alias, constant, is_readable, to_device_async, widest
from .forward import LossOutput
from .microbatches import Microbatches

EvaluateMicrobatch: TypeAlias = Callable[[Sequence[Any], dict[str, Tensor], Tensor, int], LossOutput]
"""Evaluates one microbatch, given its arguments, the buffers, the loss scale and its number."""


class Sum(NamedTuple):
    """The sums of the microbatches' losses and gradients, each multiplied by its share of the total weight."""

    output: LossOutput
    counted: float | Tensor
    """The shares of the parts that had a loss."""
    is_short: bool
    """Whether some returned None instead, so that the shares don't add up to 1."""


def accumulate(
    evaluate: EvaluateMicrobatch,
    args: Sequence[Any],
    buffers: dict[str, Tensor],
    scale: Tensor,
    batch_weight: Callable[..., Any] | None,
) -> LossOutput:
    """`evaluate` for each microbatch in `args`, as one loss and one set of gradients."""
    if not any(map(isinstance, args, repeat(Microbatches))):
        return evaluate(args, buffers, scale, 0)
    weights = part_weights(args, batch_weight, scale.device)
    exact = scale.to(widest(scale.device))  # a share of it must not round a float64 model's gradients
    return mean_of(summed(evaluate, args, buffers, exact, weights, sum(weights)))


def summed(
    evaluate: EvaluateMicrobatch,
    args: Sequence[Any],
    buffers: dict[str, Tensor],
    scale: Tensor,
    weights: list[Any],
    total: Any,
) -> Sum:
    """Evaluate the microbatches in turn, and add up their results.

    Each backward pass starts from the microbatch's share of the scale, so its values are as large as in a whole batch.
    A microbatch of weight 0 is not run if the host can read the weight. Otherwise it runs, and its effects are dropped.
    """
    split = {k: arg for k, arg in enumerate(args) if isinstance(arg, Microbatches)}
    if not split:
        only = evaluate(args, buffers, scale / total, 0)
        return Sum(only, 0, True) if only.loss is None else Sum(only._replace(loss=only.loss / total), 1 / total, False)
    is_on_device = isinstance(total, Tensor)
    whole = torch.where(total > 0, total, 1.0) if is_on_device else total

    sums: dict[int, Tensor] = {}
    aux: list[Any] = [None] * len(weights)
    shares, terms = [], []
    for number, (weight, parts) in enumerate(zip(weights, zip(*split.values()))):
        if not is_on_device and weight == 0:
            continue
        share, slices = weight / whole, dict(zip(split, parts))
        part = evaluate([slices.get(k, arg) for k, arg in enumerate(args)], buffers, scale * share, number)
        aux[number] = part.aux
        if part.loss is not None:
            part = _dropped_unless(weight != 0, part, buffers) if is_on_device else part
            assert part.loss is not None
            _add(sums, part.grads)
            shares.append(share)
            terms.append(to_device_async(part.loss, scale.device) * share)
            buffers = part.buffers
        del part  # before the next one's gradients exist
    is_short = len(terms) < sum(is_on_device or weight != 0 for weight in weights)
    return Sum(LossOutput(torch.stack(terms).sum() if terms else None, aux, sums, buffers), sum(shares), is_short)


def mean_of(total: Sum) -> LossOutput:
    """Turn a `Sum` into the mean over the microbatches that had a loss."""
    output, counted, is_short = total
    if (loss := output.loss) is None:
        return output
    if is_short:
        factor = 1 / (torch.where(counted > 0, counted, 1.0) if isinstance(counted, Tensor) else counted)
        loss = loss * factor
        for i, grad in output.grads.items():
            output.grads[i] = grad * (to_device_async(factor, grad.device) if isinstance(factor, Tensor) else factor)
    return output._replace(loss=loss, happened=counted != 0 if isinstance(counted, Tensor) else None)


def part_weights(
    args: Sequence[Any], batch_weight: Callable[..., Any] | None, scalar_device: torch.device
) -> list[Any]:
    """Each microbatch's weight: all numbers, or all tensors if the host can't read one. A whole batch is one."""
    if not (split := [arg for arg in args if isinstance(arg, Microbatches)]):
        return [1]
    rows = {parts._rows for parts in split} - {None}
    if len({len(parts) for parts in split}) > 1 or len(rows) > 1:
        raise ValueError(f"The step's Microbatches arguments don't match: {split}. Split them together, as a tuple.")
    if batch_weight is None:
        return list(rows.pop() or ()) if rows else [1] * len(split[0])
    weights = [_checked(batch_weight(*parts), number) for number, parts in enumerate(zip(*split))]
    if not any(isinstance(weight, Tensor) for weight in weights):
        return weights
    return [
        to_device_async(w, scalar_device) if isinstance(w, Tensor) else constant(w, torch.float32, scalar_device)
        for w in weights
    ]


def _checked(weight: Any, number: int) -> float | Tensor:
    if isinstance(weight, Tensor) and weight.numel() == 1:
        if not is_readable(weight):
            weight = alias(weight).reshape(()).float()
            return torch.where(weight >= 0, weight, torch.nan)  # which makes the step a skip
        weight = weight.item()
    elif isinstance(weight, np.ndarray | np.generic) and weight.size == 1:
        weight = weight.item()
    if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
        shown = weight if isinstance(weight, Real) else describe(weight)
        raise ValueError(
            f"batch_weight must give a finite number, at least 0, but gave {shown} for microbatch {number}."
        )
    return float(weight)


def _dropped_unless(keep: Tensor, part: LossOutput, before: dict[str, Tensor]) -> LossOutput:
    def choose(new: Tensor, old: Any) -> Tensor:
        return torch.where(to_device_async(keep, new.device), new, old)

    assert part.loss is not None
    grads = {i: choose(grad, 0.0) for i, grad in part.grads.items()}
    same = {path for path, new in part.buffers.items() if path in before and before[path].shape == new.shape}
    buffers = {path: choose(new, before[path]) if path in same else new for path, new in part.buffers.items()}
    return part._replace(loss=choose(part.loss, 0.0), grads=grads, buffers=buffers)


def _add(sums: dict[int, Tensor], grads: dict[int, Tensor]) -> None:
    """Takes the gradients out of `grads` one by one, so that each is freed as it is added."""
    while grads:
        i, grad = grads.popitem()
        if i not in sums:
            sums[i] = grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True)
        elif is_transformed():
            sums[i] = sums[i] + grad
        else:
            sums[i] += grad
