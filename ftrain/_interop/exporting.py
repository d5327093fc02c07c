"""`export_torch`: loads a state into a model, its `torch.optim` optimizers and their `GradScaler`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._base.errors import listing, warn
from .._base.interrupts import defer_sigint
from .._base.modes import step_modes
from .._optim_core.fused_chain import COUNT, STEP
from .._state.layout import Layout
from .._state.packed import PackedState
from .._state.train_state import TrainState, check_state
from ..optim._optimizers.torch_state import Capture
from . import foreign, native, scalers, schedulers
from .bind import write_back
from .groups import Optimizers, ParamGroup, Slots, read_groups
from .scalers import Scalers


def export_torch(state: TrainState, optimizer: Optimizers, scaler: Scalers = None) -> None:
    """Hand a run to plain PyTorch: load the state into its model, the optimizers and the scaler.

    Their `state_dict()`s are then an ordinary checkpoint. The state is unchanged, and shares no memory with them. It
    holds no hyperparameters, so the optimizers and the scaler keep theirs. An error leaves everything as it was.

    Args:
        state: From `import_torch` or from any step.
        optimizer: As in `import_torch`, built on the model that the state was made from. Each parameter gets the slots
            of its partition, or where partitions overlap, of the one that has its group's name.
        scaler: A `GradScaler`, or a dict of them by loss. One that serves several losses gets the lowest scale.

    Examples:
        >>> model = torch.nn.Linear(3, 2)
        >>> step = make_train_step(lambda model, x: model(x).sum(), optim.adam(0.01))
        >>> state, info = step(step.init(model), torch.ones(3))
        >>> optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        >>> ftrain.export_torch(state, optimizer)
        >>> optimizer.state_dict()["state"][1]["exp_avg"]
        tensor([0.1000, 0.1000])
    """
    check_state(state, "export_torch")
    with defer_sigint(), step_modes():
        packed = state._current()
        layout, model = packed.layout, packed.layout.model
        if layout.shard_specs:
            raise ValueError(
                "export_torch needs whole leaves, but this rank has only shards of "
                f"{listing(layout.paths[i] for i in layout.shard_specs)}. Save the state with ftrain.save, load it "
                "in one process with a step that has no mesh and a model of plain tensors, and export that."
            )
        model.check_unchanged(packed.devices)
        plain = {i: tensor for i, tensor in model.original_tensors.items() if i not in model.owners}
        originals = plain | {i: model.parameter(i) for i in model.owners}
        groups = read_groups(optimizer, {id(tensor): layout.paths[i] for i, tensor in originals.items()})
        sources, opt_state = {group.name: _sources(group, layout) for group in groups}, state.opt_state

        loads: list[Callable[[], Any]] = []
        for target in dict.fromkeys(group.optimizer for group in groups):
            target_groups = [group for group in groups if group.optimizer is target]
            loads += _prepare_loads(target, target_groups, sources, opt_state, packed)
        saved = scalers.state_dicts(scalers.by_loss(scaler), packed)
        loads += [partial(grad_scaler.load_state_dict, state_dict) for grad_scaler, state_dict in saved.items()]
        _warn_of_unexported(groups, sources, {name: opt_state[name] for name in layout.optimizers})

        write_back(state)
        weights = packed.weights()
        for i, tensor in plain.items():
            tensor.data = weights[i].to(tensor.device, tensor.dtype, copy=True)
        for load in loads:
            load()


def _sources(group: ParamGroup, layout: Layout) -> dict[str, list[str]]:
    """The paths of the group's trained leaves, in the model's order, keyed by the partition that has their slots."""
    found: dict[str, list[str]] = {}
    for i, names in layout.partitions_of.items():
        if (path := layout.paths[i]) in group.params and (names := tuple(filter(layout.optimizers.get, names))):
            if len(names) > 1 and group.name not in names:
                raise ValueError(
                    f"{path!r} is in the partitions {listing(names)}, and {group} is named after none. Give the "
                    f"optimizers as a dict by partition, such as {{{names[0]!r}: optimizer}}."
                )
            found.setdefault(group.name if group.name in names else names[0], []).append(path)
    return found


def _prepare_loads(
    optimizer: Optimizer,
    groups: Sequence[ParamGroup],
    sources: Mapping[str, Mapping[str, list[str]]],
    opt_state: Mapping[str, Slots],
    packed: PackedState,
) -> list[Callable[[], Any]]:
    """Validate one optimizer's export, and return the calls that perform it, to run after every check has passed."""
    layout, entries = packed.layout, dict[Tensor, dict[str, Any]]()
    weights = dict(zip(layout.paths, packed.weights()))
    loads: list[Callable[[], Any]] = []
    for group in groups:
        for name, paths in sources[group.name].items():
            if layout.optimizers[name] == f"from_torch({type(optimizer).__name__})":
                slots = foreign.entries(group, name, paths, opt_state[name])
                loads.append(partial(Capture(optimizer, group.params).restore, slots))
            elif native.stands_for(group, layout.optimizers[name]):
                found = native.entries(group, name, {path: weights[path] for path in paths}, opt_state[name])
                entries |= {group.params[path]: entry for path, entry in found.items()}
            else:
                raise ValueError(
                    f"The partition {name!r} has the state of {layout.optimizers[name]}, not of {group}. Give "
                    "the class of torch.optim that the spec stands for, or the one that optim.from_torch was given."
                )
    return [*loads, partial(_load_entries, optimizer, entries)] if entries else loads


def _load_entries(optimizer: Optimizer, entries: Mapping[Tensor, dict[str, Any]]) -> None:
    """Load per-parameter state with `load_state_dict`, which moves each tensor to where the kernels need it."""
    saved, groups = optimizer.state_dict(), optimizer.param_groups
    for live, group in zip(groups, saved["param_groups"]):
        for param, param_id in zip(live["params"], group["params"]):
            if param in entries:
                saved["state"][param_id] = entries[param]
    saved["state"] = {param_id: entry for param_id, entry in saved["state"].items() if entry}
    optimizer.load_state_dict(saved)
    optimizer.param_groups = groups  # not copies: the user may hold a group, or a tensor that is its rate


def _warn_of_unexported(
    groups: Sequence[ParamGroup], sources: Mapping[str, Mapping[str, list[str]]], opt_state: Mapping[str, Slots]
) -> None:
    exported = {
        (name, path) for by_partition in sources.values() for name, paths in by_partition.items() for path in paths
    }
    for name, slots in opt_state.items():
        if left := [path for path in slots[STEP] if (name, path) not in exported]:
            warn(f"No optimizer takes the slots that partition {name!r} keeps for {listing(left)}. Add one that does.")
    live = schedulers.attached(groups)
    for group in groups:
        if counts := [int(opt_state[name][COUNT]) for name in sources[group.name]]:
            schedulers.check_caught_up(group, live[group.name], max(counts))
