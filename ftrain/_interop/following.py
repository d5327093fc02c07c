"""Lets a step follow a torch optimizer that another library has built, and whose scheduler that library steps."""

import copy
from collections import defaultdict
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .._optim_core.resolved import DEFAULT
from .._state.train_state import TrainState
from ..optim import Spec
from . import native
from .groups import LABEL_KEYS, SCHEDULER_KEYS, Optimizers, read_groups
from .importing import import_torch
from .schedulers import scheduled


class FollowedOptimizer:
    """A torch optimizer that never gets a gradient, and whose parameter groups say what a step should do.

    Args:
        optimizer: One of torch.optim's own classes, unless `per_group`.
        per_group: Whether the optimizer is of another class that is known to treat its groups independently.
    """

    def __init__(self, optimizer: Optimizer, per_group: bool) -> None:
        if type(optimizer) not in native.RULES and not per_group:
            name = type(optimizer).__name__
            raise ValueError(f"ftrain has no rule for {name}. Pass opt_spec=ftrain.optim.from_torch({name}, ...).")
        self.optimizer, self._per_group = optimizer, per_group
        self._groups: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {}
        """For each partition, its live parameter group and the settings that the spec was built with."""

    def take_over(self, model: nn.Module, seed: int) -> tuple[Spec, TrainState | None]:
        """Return the optimizer's spec, and a state if the optimizer has taken steps. Frees the optimizer's state."""
        optimizers: Optimizers = self.optimizer
        if self._per_group:
            optimizers = {str(k): self._with_one_group(group) for k, group in enumerate(self.optimizer.param_groups)}
        groups = read_groups(optimizers, {id(param): path for path, param in model.named_parameters()})
        groups = [group for group in groups if any(param.requires_grad for param in group.params.values())]
        ignored = LABEL_KEYS | SCHEDULER_KEYS
        self._groups = {
            group.name: (group.settings, {key: value for key, value in group.settings.items() if key not in ignored})
            for group in groups
        }
        present = {group.name: {key: group.settings[key] for key in scheduled(group, True)} for group in groups}
        spec, state, _ = import_torch(model, optimizers, hyper=present.get(DEFAULT, present), seed=seed)
        has_stepped = any(entry.get("step", True) for entry in self.optimizer.state.values() if entry)
        self.optimizer.state.clear()
        return spec, state if has_stepped else None

    def hyper(self) -> dict[str, Any]:
        """A step's `hyper=`: each group's rate, and any other setting that a scheduler or the user has changed."""
        changed = {
            name: {key: live[key] for key, value in first.items() if key == "lr" or live[key] != value}
            for name, (live, first) in self._groups.items()
        }
        return changed.get(DEFAULT, changed)

    def _with_one_group(self, group: dict[str, Any]) -> Optimizer:
        part = copy.copy(self.optimizer)
        part.param_groups = [group]
        part.state = defaultdict(dict, {param: part.state[param] for param in group["params"] if param in part.state})
        return part
