"""Decides one loss's update, on the device and without waiting for it: the norm, the skip, and each leaf's turn."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._state.contents import Contents
from .._state.group import Group
from .._tensors import CPU, constant, root, send, widest
from ..optim._controls import Setting
from .job import Engine, Turn


@dataclass(frozen=True)
class Plan:
    """An update that is ready. Nothing has been written yet."""

    grad_norm: Tensor
    applied: Tensor
    found_inf: Tensor
    overflow: Tensor
    """Whether the gradients were to blame for the skip, and so a smaller scale may help."""
    write: Callable[[], Contents]


def plan_update(
    contents: Contents,
    grads: Mapping[int, Tensor],
    *,
    scale: Tensor,
    settings: Mapping[str, Setting],
    toggles: Mapping[str, Tensor | None],
    sound: Iterable[Tensor],
    step_unreached: bool,
    engine: Engine,
) -> Plan:
    """Plan the update of the partitions in `toggles`.

    Args:
        contents: The state before it.
        grads: The dense gradients of the reached leaves, multiplied by `scale`.
        scale: A 0-d tensor.
        settings: Each partition's hyperparameters.
        toggles: The partitions, each with its tensor toggle if it has one.
        sound: Flags that must all be true for the update to apply, beside the finiteness of the gradients.
        step_unreached: Whether a leaf without a gradient is stepped on zeros.
        engine: What does the passes over the data.
    """
    home = contents.home
    wide = widest(home)
    zero, true = constant(0.0, wide, home), constant(True, torch.bool, home)
    unscale = scale.to(wide).reciprocal()
    on = {name: None if toggle is None else send(toggle, home) for name, toggle in toggles.items()}

    jobs, reached, squares = {}, {}, {}
    for group in contents.columns:
        if any(name in on for name in group.parts):
            own = list(map(grads.get, group.numbers))
            reached[group] = _flags(tuple([step_unreached or grad is not None for grad in own]), home)
            jobs[group] = engine(group, own)
            squares[group] = send(jobs[group].squares(send(unscale, group.device)), home)

    counted = [
        _where(_any([on[name] for name in group.parts if name in on]), own, zero) for group, own in squares.items()
    ]
    total = functools.reduce(operator.add, counted)
    is_double = any(group.dtype == torch.float64 for group in jobs)
    grad_norm = root(total).to(wide if is_double else torch.float32)
    finite = grad_norm.isfinite()
    is_sound = functools.reduce(operator.and_, sound, true)
    for name, setting in settings.items():
        for doubt in setting.doubts:
            is_sound = is_sound & _where(on[name], doubt, true)
    attempted, ok = _any(list(on.values())), finite & is_sound
    applied, found_inf, overflow = (_where(attempted, flag, ~true) for flag in (ok, ~ok, is_sound & ~finite))

    counts, steps = dict(contents.counts), {group: dict(own) for group, own in contents.steps.items()}
    turns: dict[Group, list[Turn]] = {group: [] for group in jobs}
    for name, toggle in on.items():
        go = ok if toggle is None else ok & toggle
        groups = [group for group in jobs if name in group.parts]
        own_squares = functools.reduce(operator.add, (squares[group] for group in groups))
        gain = settings[name].gain(unscale, *(torch.where(go, value, zero) for value in (total, own_squares)))
        counts[name] = counts[name] + go
        for group in groups:
            leaf_go, taken = go & reached[group], steps[group][name]
            coefficients = settings[name].coefficients((taken + 1).to(wide))
            turns[group].append(Turn(name, settings[name].part.maths, leaf_go, gain, coefficients))
            steps[group][name] = taken + leaf_go
    writers = {group: job.prepare(contents.columns[group], turns[group]) for group, job in jobs.items()}

    def write() -> Contents:
        columns = contents.columns | {group: writer() for group, writer in writers.items()}
        return replace(contents, columns=columns, counts=counts, steps=steps)

    return Plan(grad_norm, applied, found_inf, overflow, write)


def _any(toggles: list[Any]) -> Tensor | None:
    """None stands for a partition that is active for certain."""
    return None if any(toggle is None for toggle in toggles) else functools.reduce(operator.or_, toggles)


def _where(toggle: Tensor | None, value: Tensor, otherwise: Tensor) -> Tensor:
    return value if toggle is None else torch.where(toggle, value, otherwise)


@functools.lru_cache(maxsize=64)
def _flags(values: tuple[bool, ...], device: torch.device) -> Tensor:
    with _torch.outside_transforms():
        return send(torch.tensor(values, device=CPU), device)
