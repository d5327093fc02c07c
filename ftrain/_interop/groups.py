"""Reads the `param_groups` of torch optimizers, names each as a partition and matches it to a model's leaves."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor
from torch.optim import Optimizer

from .._base.errors import describe, listing
from .._base.paths import join
from .._optim_core.resolved import DEFAULT

Optimizers: TypeAlias = Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer]
Slots: TypeAlias = dict[str, Any]
"""One partition of an `opt_state`."""

SCHEDULER_KEYS = frozenset({"initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum"})
"""The keys that torch's schedulers add to a parameter group."""
LABEL_KEYS = frozenset({"params", "param_names", "name"})
OTHER_STAGES = "To drop the slots of other stages, export step.init(state) of a step that has the optimizer alone."


@dataclass(frozen=True, eq=False)
class ParamGroup:
    """One entry of a torch optimizer's `param_groups`. It is unrelated to the `FlatGroup` of a packed state."""

    name: str
    """The name of the group's partition."""
    owner: str
    """The name of the group's optimizer, or "" if a single optimizer was given."""
    optimizer: Optimizer
    settings: dict[str, Any]
    """The live entry of `param_groups`."""
    params: dict[str, Tensor]
    """The parameters by path, in the group's order."""

    def __str__(self) -> str:
        return type(self.optimizer).__name__ + (f" {self.name!r}" if self.name != DEFAULT else "")


def read_groups(optimizers: Optimizers, paths: Mapping[int, str]) -> list[ParamGroup]:
    """The optimizers' non-empty parameter groups. `paths` maps the `id` of each of the model's tensors to its path."""
    groups = []
    for owner, optimizer in _by_name(optimizers).items():
        for k, settings in enumerate(optimizer.param_groups):
            label = "" if len(optimizer.param_groups) == 1 else str(settings.get("name", k))
            group = ParamGroup(join(owner, label) or DEFAULT, owner, optimizer, settings, {})
            for position, param in enumerate(settings["params"]):
                if id(param) not in paths:
                    raise ValueError(
                        f"Parameter {position} of {group}, {describe(param)}, is not one of the model's own tensors. "
                        "The model must hold all that the optimizers train, as in {'net': net, 'temperature': t}, "
                        "and they must be built on that very model, not on a copy."
                    )
                if paths[id(param)] in group.params:
                    raise ValueError(
                        f"{group} lists {paths[id(param)]!r} twice, and so steps it twice. List a tied weight once."
                    )
                group.params[paths[id(param)]] = param
            groups += [group] if group.params else []
    if repeated := [name for name, count in Counter(group.name for group in groups).items() if count > 1]:
        raise ValueError(f"Two parameter groups would both be the partition {listing(repeated)}. Rename one.")
    return groups


def _by_name(optimizers: Optimizers) -> dict[str, Optimizer]:
    named: dict[str, Any]
    if isinstance(optimizers, Mapping):
        named = {str(name): optimizer for name, optimizer in optimizers.items()}
    elif isinstance(optimizers, list | tuple):
        named = {str(k): optimizer for k, optimizer in enumerate(optimizers)}
    else:
        named = {"": optimizers}
    for optimizer in named.values() or [optimizers]:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"Expected a torch.optim.Optimizer, or a list or dict of them, not {describe(optimizer)}. For a saved "
                "state dict, build the optimizer and call its load_state_dict first."
            )
        if inner := [name for name, value in vars(optimizer).items() if isinstance(value, Optimizer)]:
            raise TypeError(
                f"{type(optimizer).__name__} wraps another optimizer, its attribute {inner[0]!r}. Give that one, and "
                "add what the wrapper does to the spec: optim.lookahead, optim.sam and optim.ema may serve."
            )
    if len(set(map(id, named.values()))) < len(named):
        raise ValueError("The same optimizer is given twice. Give each once.")
    return named
