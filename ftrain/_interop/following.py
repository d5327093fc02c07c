"""Lets a step follow a torch optimizer that another library has built, and whose scheduler that library steps."""

import copy
from collections import defaultdict
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .._base.modes import step_modes
from .._optim_core.fused_chain import STEP
from .._optim_core.resolved import DEFAULT
from .._state.train_state import TrainState
from ..optim import Spec
from . import native
from .groups import LABEL_KEYS, SCHEDULER_KEYS, Optimizers, read_groups
from .importing import import_torch, trained_groups, with_opt_state
from .schedulers import scheduled

_KEPT = "_ftrain_state"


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
        self.earlier: TrainState | None = vars(optimizer).pop(_KEPT, None)
        """The last state of an earlier run that followed this optimizer."""
        self._group_count = len(optimizer.param_groups)
        self._groups: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {}
        """For each partition, its live parameter group and the settings that the spec was built with."""

    def take_over(self, model: nn.Module, seed: int) -> tuple[Spec, TrainState | None]:
        """Return the optimizer's spec, and a state if the optimizer has taken steps. Frees the optimizer's state."""
        optimizers: Optimizers = self.optimizer
        if self._per_group:
            optimizers = {str(k): self._with_one_group(group) for k, group in enumerate(self.optimizer.param_groups)}
        groups = trained_groups(read_groups(optimizers, {id(param): path for path, param in model.named_parameters()}))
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
        if len(self.optimizer.param_groups) != self._group_count:
            raise ValueError("A parameter group was added or removed in mid-run. Stop there, and call train() again.")
        changed = {
            name: {key: live[key] for key, value in first.items() if key == "lr" or live[key] != value}
            for name, (live, first) in self._groups.items()
        }
        return changed.get(DEFAULT, changed)

    def untrained(self, model: nn.Module) -> list[str]:
        """The paths of the parameters that require grad, but are not in the optimizer."""
        held = {param for group in self.optimizer.param_groups for param in group["params"]}
        return [path for path, param in model.named_parameters() if param.requires_grad and param not in held]

    def keep(self, state: TrainState) -> None:
        """Leave a run's last state on the optimizer, as its own moments would stay, for the next run."""
        vars(self.optimizer)[_KEPT], self.earlier = state, None

    def _with_one_group(self, group: dict[str, Any]) -> Optimizer:
        part = copy.copy(self.optimizer)
        part.param_groups = [group]
        part.state = defaultdict(dict, {param: part.state[param] for param in group["params"] if param in part.state})
        return part


@step_modes()
def with_slots_of(old: TrainState, new: TrainState) -> TrainState:
    """Return `new` with the optimizer state of `old`, except that of leaves that are no longer trained."""
    opt_state = {name: dict(slots) for name, slots in new.opt_state.items()}
    for name in old.opt_state.keys() & new.opt_state.keys():
        before, after = old.opt_state[name], opt_state[name]
        dropped = before[STEP].keys() - after[STEP].keys()
        for slot, values in before.items():
            if isinstance(values, dict):
                values = after.get(slot, {}) | {path: value for path, value in values.items() if path not in dropped}
            after[slot] = values
    return TrainState._of(with_opt_state(new._current(), opt_state))
