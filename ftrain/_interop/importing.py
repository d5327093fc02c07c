"""`import_torch`: converts a plain PyTorch run to a spec and a state."""

import glob
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from torch import Tensor, nn

from .. import optim
from .._base import internals
from .._base.errors import describe, listing, unknown
from .._base.modes import step_modes
from .._modules.model import read_model
from .._optim_core.fused_chain import COUNT, STEP
from .._optim_core.resolved import DEFAULT
from .._state.loss_scale import DynamicScale
from .._state.named import absorb, export
from .._state.packed import PackedState
from .._state.sharding import is_dtensor
from .._state.train_state import TrainState
from .._step.api import make_train_step
from ..optim import Spec
from . import foreign, native, scalers, schedulers
from .groups import Optimizers, ParamGroup, Slots, read_groups
from .scalers import Scalers


@step_modes()
def import_torch(
    model: Any,
    optimizer: Optimizers,
    scaler: Scalers = None,
    *,
    hyper: Mapping[str, Any] | None = None,
    count: int | None = None,
    seed: int | None = None,
) -> tuple[Spec, TrainState, DynamicScale | Literal["auto"] | None]:
    """Take over a PyTorch run between two steps. Returns a spec, a state, and the `loss_scale` for `make_train_step`.

    Each parameter group becomes a partition, and parameters in no optimizer are frozen. The arguments are not modified.
    Anything that would be lost, such as a scheduler or a hook, raises an error that says what to do.

    Args:
        model: What `step.init` takes. It must hold every tensor that the optimizers train.
        optimizer: A `torch.optim.Optimizer`, or a list or dict of them in the order in which they step.
        scaler: A `GradScaler`. For a step with a dict of losses, a dict of scalers with the same keys. Without a
            scaler, the returned `loss_scale` is `"auto"`.
        hyper: Values or schedules that override the groups': `{"lr": x}`, or `{"gen": {"lr": x}}` for one optimizer
            or partition. It must cover whatever a scheduler has been setting.
        count: The updates so far, where schedules resume. The default is the highest `step` in each optimizer.
        seed: As in `step.init`.

    Examples:
        >>> model = torch.nn.Linear(3, 2)
        >>> optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        >>> model(torch.ones(3)).sum().backward()
        >>> optimizer.step()
        >>> spec, state, loss_scale = ftrain.import_torch(model, optimizer)
        >>> step = make_train_step(lambda model, x: model(x).sum(), spec, loss_scale=loss_scale)
        >>> state, info = step(state, torch.ones(3))
        >>> state.opt_state["default"]["count"]
        tensor(2)
    """
    if count is not None and (isinstance(count, bool) or not isinstance(count, int) or count < 0):
        raise ValueError(f"count must be a whole number, at least 0, not {count!r}.")
    if isinstance(model, TrainState):
        raise TypeError("import_torch takes the model itself, not a TrainState.")
    read, tensors, _ = read_model(model)
    leaves = dict(zip(read.index.paths, tensors))
    if dtensors := [path for path, tensor in leaves.items() if is_dtensor(tensor)]:
        raise ValueError(
            f"import_torch can't take DTensors, such as {listing(dtensors)}. Load the run's full state dicts into a "
            "model and an optimizer of plain tensors, and import those. Or start the optimizer anew, with step.init."
        )
    groups = trained_groups(read_groups(optimizer, {id(tensor): path for path, tensor in leaves.items()}))
    overrides, live = _overrides(groups, hyper), schedulers.attached(groups)
    specs: dict[str, Any] = {}
    for group in groups:
        _check_no_hooks(group)
        schedulers.check_replaced(group, live[group.name], overrides[group.name])
        specs[group.name] = (native if native.takes(group) else foreign).spec_of(group, overrides[group.name])

    spec, by_loss = _composed(groups, specs, leaves), scalers.by_loss(scaler)
    loss_scale = scalers.rule_of(by_loss)
    losses: Any = dict.fromkeys(by_loss, _dummy_loss) if isinstance(scaler, Mapping) else _dummy_loss
    fresh = make_train_step(losses, spec, loss_scale=loss_scale).init(model, seed=seed)._unspent()
    opt_state = export(fresh, "opt_state")
    for group in groups:
        slots = opt_state[group.name]
        if native.takes(group):
            native.read(group, list(slots[STEP]), slots)
        else:
            foreign.read(group, list(slots[STEP]), slots, specs[group.name], list(overrides[group.name]))
    for group in groups:
        siblings = [other for other in groups if other.owner == group.owner]
        updates = _highest_step(siblings, opt_state) if count is None else count
        _check_counted(group, overrides[group.name], count)
        schedulers.check_continues(group, overrides[group.name], updates)
        opt_state[group.name][COUNT].fill_(updates)

    packed = with_opt_state(fresh, opt_state)
    calls = max(int(slots[COUNT]) for slots in opt_state.values())  # so that no step's random numbers come twice
    return spec, TrainState._of(replace(scalers.read(by_loss, packed), calls=calls)), loss_scale


def with_opt_state(fresh: PackedState, opt_state: Mapping[str, Slots]) -> PackedState:
    """Replace the optimizer state of `fresh`, which is spent. A `from_torch` optimizer may bring new slots."""
    new = absorb(fresh.layout, replace(fresh, unpacked_slots={}), {"opt_state": opt_state})
    return new.safe_to_return(fresh, spent=True)


def _dummy_loss(*args: Any) -> None:
    """A dummy loss for `init`: a state depends on the keys of the losses, but not on the functions."""


def trained_groups(groups: Sequence[ParamGroup]) -> list[ParamGroup]:
    """Drop the groups that are entirely frozen. Raises an error if that leaves an optimizer with none."""
    kept = [group for group in groups if any(param.requires_grad for param in group.params.values())]
    for group in groups:
        if not any(other.owner == group.owner for other in kept):
            raise ValueError(
                f"{group} has nothing to train: {listing(group.params)} have requires_grad=False. If they are toggled "
                "off for another optimizer's turn, turn them on again. Otherwise leave this optimizer out."
            )
    if not kept:
        raise ValueError("The optimizer has no parameters.")
    return kept


def _overrides(groups: Sequence[ParamGroup], hyper: Mapping[str, Any] | None) -> dict[str, dict[str, Any]]:
    """Resolve `hyper` for each partition. A partition's entry beats its optimizer's, which beats a global one."""
    hyper = {} if hyper is None else hyper
    if not isinstance(hyper, Mapping):
        raise TypeError(f"hyper must be a dict such as {{'lr': schedule}}, not {describe(hyper)}.")
    names = dict.fromkeys(name for group in groups for name in (group.owner, group.name) if name)
    specific = {name: entry for name, entry in hyper.items() if isinstance(entry, Mapping)}
    for name in specific.keys() - names.keys():
        raise unknown("optimizer or partition", name, names)
    shared = {name: value for name, value in hyper.items() if name not in specific}
    return {group.name: {**shared, **specific.get(group.owner, {}), **specific.get(group.name, {})} for group in groups}


def _check_no_hooks(group: ParamGroup) -> None:
    hooks = internals.step_hooks(group.optimizer)
    patched = vars(group.optimizer).get("step")
    if patched is not None and "initial_lr" not in group.settings:  # a scheduler wraps it, only to watch
        hooks.append(patched)
    if hooks:
        raise ValueError(
            f"{group} runs {listing(getattr(hook, '__qualname__', hook) for hook in hooks)} with each step, and a spec "
            "wouldn't. Remove the hook, and do its work in the spec, as with optim.chain, or in your loop."
        )


def _composed(groups: Sequence[ParamGroup], specs: Mapping[str, Spec], leaves: Mapping[str, Tensor]) -> Spec:
    """Combine the groups' specs with `optim.partition`, and freeze the leaves that are in no group.

    A frozen parameter stays in its group's selector, so that it trains once unfrozen. A plain tensor without
    `requires_grad` is left out, since `init` ignores that flag on plain tensors.
    """
    taken = {
        group.name: [
            path for path, leaf in group.params.items() if leaf.requires_grad or isinstance(leaf, nn.Parameter)
        ]
        for group in groups
    }
    listed = [path for paths in taken.values() for path in paths]
    rest = leaves.keys() - set(listed)
    if list(specs) == [DEFAULT] and not rest:
        return specs[DEFAULT]
    partitions: dict[str, Any] = {name: ([glob.escape(path) for path in taken[name]], specs[name]) for name in specs}
    if rest:
        name = "frozen"
        while name in partitions:
            name += "_"
        partitions[name] = (..., optim.frozen())
    return optim.partition(partitions, overlap=len(set(listed)) < len(listed))


def _highest_step(groups: Sequence[ParamGroup], opt_state: Mapping[str, Slots]) -> int:
    return max(int(step) for group in groups for step in opt_state[group.name][STEP].values())


def _check_counted(group: ParamGroup, hyper: Mapping[str, Any], count: int | None) -> None:
    values = [item for value in hyper.values() for item in (value if isinstance(value, tuple | list) else [value])]
    if count is None and any(map(callable, values)) and not _keeps_count(group):
        raise ValueError(
            f"{group} keeps no count of its updates, from which a schedule could go on. Pass count=, such as "
            "count=scheduler.last_epoch."
        )


def _keeps_count(group: ParamGroup) -> bool:
    if native.takes(group):
        return native.counts(group)
    entries = [entry for entry in group.optimizer.state.values() if isinstance(entry, Mapping)]
    return any(STEP in entry for entry in (group.settings, *entries))
