"""Imports and exports optimizer classes that have no ftrain rule. They keep running under `optim.from_torch`."""

import inspect
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import optim, tree
from .._base.errors import listing, unknown
from .._base.paths import Plain
from .._optim_core.fused_chain import COUNT, STEP, in_rule, in_state
from ..optim._optimizers.torch_state import EXTRA, Capture
from .groups import LABEL_KEYS, OTHER_STAGES, SCHEDULER_KEYS, ParamGroup, Slots

_SETTINGS = (bool, int, float, str, types.NoneType, torch.dtype, types.FunctionType, types.BuiltinFunctionType)


def spec_of(group: ParamGroup, hyper: Mapping[str, Any]) -> optim.from_torch:
    """Build the `optim.from_torch` spec for a parameter group.

    Constructor arguments that the group lacks are taken from the optimizer's attributes. `read` carries over the rest.
    """
    optimizer, cls = group.optimizer, type(group.optimizer)
    _check_groups_independent(group)
    if group.settings.get("train_mode") is False and optimizer.state:  # as schedule-free optimizers have it
        raise ValueError(f"{group} has put its averages into the model, for evaluation. Call optimizer.train() first.")
    attributes = {name: value for name, value in vars(optimizer).items() if isinstance(value, _SETTINGS)}
    known, accepted = attributes | group.settings, _constructor_arguments(cls)
    for name in hyper.keys() - set(accepted):
        raise unknown("hyperparameter", name, accepted)
    arguments = {name: known[name] for name in accepted if name in known}
    arguments = tree.map(lambda value: value.clone() if isinstance(value, Tensor) else value, arguments)
    try:
        return optim.from_torch(cls, **arguments | dict(hyper))
    except TypeError as error:
        raise _unsupported_error(group, f"it can't be built again from {listing(arguments, 12)} ({error})") from error


def read(group: ParamGroup, paths: list[str], slots: Slots, spec: optim.from_torch, overridden: list[str]) -> None:
    """Replace fresh `slots` with all the live optimizer's state that a new instance, built from `spec`, would lack."""
    live = Capture(group.optimizer, group.params)
    rebuilt, fresh = spec._build({path: group.params[path].detach() for path in paths})
    if list(live.optimizers) != list(fresh.optimizers):
        raise _unsupported_error(group, "it holds other optimizers, which its arguments don't make again")
    for name, value in (vars(group.optimizer) | group.settings).items():
        rebuilt_value = (vars(rebuilt) | rebuilt.param_groups[0]).get(name)
        if (
            name != "step"
            and callable(value)
            and getattr(value, "__func__", value) != getattr(rebuilt_value, "__func__", rebuilt_value)
        ):
            raise _unsupported_error(group, f"its arguments don't make its function {name!r} again")
    live.built = fresh.built
    taken = live.take()
    _check_order(group, paths, taken)

    dropped = {f"param_groups.0/{key}" for key in (*LABEL_KEYS, *SCHEDULER_KEYS, *overridden)}
    for name in [name for name in slots if name not in (COUNT, STEP)]:
        del slots[name]
    for name, values in taken.items():
        kept = {key: v for key, v in values.items() if (key not in dropped if name == EXTRA else key in paths)}
        if kept:
            slots[in_state("", name)] = tree.map(torch.clone, kept)
    for path in paths:
        steps = taken.get(STEP, {}).get(path, group.settings.get(STEP, 0))
        slots[STEP][path].fill_(int(steps.value if isinstance(steps, Plain) else steps))


def entries(group: ParamGroup, partition: str, paths: list[str], slots: Slots) -> dict[str, Any]:
    """The slots in the form that `Capture.restore` takes. Leaves outside `paths` keep the optimizer's state."""
    _check_groups_independent(group)
    if list(slots[STEP]) != paths:
        raise ValueError(
            f"The partition {partition!r} has other leaves than {group}, whose state may not come apart by leaf. "
            f"Build the optimizer on exactly {listing(slots[STEP])}."
        )
    if others := [name for name in slots if name not in (COUNT, STEP) and not in_rule("", name)]:
        raise ValueError(f"The partition {partition!r} keeps {listing(others)}, and {group} doesn't. {OTHER_STAGES}")
    found = {torch_name: dict(values) for name, values in slots.items() if (torch_name := in_rule("", name))}
    _check_order(group, paths, found)
    for name, values in Capture(group.optimizer, group.params).take().items():
        for path in values.keys() - set(paths) if name != EXTRA else ():
            found.setdefault(name, {})[path] = values[path]
    return found


def _check_groups_independent(group: ParamGroup) -> None:
    """Reject a third-party optimizer with several parameter groups, since each would get a separate instance.

    torch's classes treat groups independently. Another class may pool statistics over them, as Prodigy does.
    """
    cls = type(group.optimizer)
    if len(group.optimizer.param_groups) > 1 and not cls.__module__.startswith("torch.optim."):
        raise _unsupported_error(
            group, "it has several parameter groups, and may not work the same with an instance for each"
        )


def _check_order(group: ParamGroup, paths: list[str], slots: Mapping[str, Any]) -> None:
    """Reject an optimizer that could differ when a step gives it only the trainable leaves, in the model's order."""
    trained = set(paths)
    if [path for path in group.params if path in trained] != paths:
        raise _unsupported_error(group, f"it has its parameters in another order than the model's, {listing(paths)}")
    sizes = {sum(group.params[path].numel() for path in subset) for subset in (paths, group.params) if len(subset) > 1}
    if len(paths) < len(group.params) and any(leaf.numel() in sizes for leaf in tree.leaves(dict(slots))):
        raise _unsupported_error(group, "its state spans all its parameters, and some of them are frozen")


def _constructor_arguments(cls: type) -> list[str]:
    names: list[str] = []
    for base in cls.__mro__[: cls.__mro__.index(torch.optim.Optimizer)]:
        if "__init__" in vars(base):
            parameters = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
            named = [p for p in parameters[1:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
            names += [p.name for p in named if p.name not in names]
            if not any(p.kind == p.VAR_KEYWORD for p in parameters):
                break
    return names


def _unsupported_error(group: ParamGroup, cause: str) -> ValueError:
    return ValueError(
        f"{group} has no rule in ftrain, and its state can't pass through optim.from_torch: {cause}. Start it anew, "
        f"with optim.from_torch({type(group.optimizer).__name__}, ...) or in torch, from the weights alone."
    )
