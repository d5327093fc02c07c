"""optax's protocol, as an adapter over the rules: a spec at work without a step."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import tree
from .._messages import describe, listing
from .._paths import Index, dotted_paths, mismatch
from .._tensors import alias, constant, own_modes, real, send, widest
from .._zero import Expected, Zero, read_gradients
from ._controls import Setting, read_active, read_hyper
from ._hyper import declared
from ._program import COUNT, STEP, Program


@own_modes()
def init(program: Program, params: Any) -> dict[str, dict[str, Any]]:
    index, leaves = _read(params)
    trainable = {i for i, leaf in enumerate(leaves) if leaf.is_floating_point() or leaf.is_complex()}
    opt_state = {}
    for name, members in program.assign(index, leaves, trainable).items():
        part = program.trained[name]
        slots: dict[str, Any] = {slot: {} for slot in (STEP, *part.maths.slot_names)}
        for i in members:
            leaf = leaves[i].to(torch.promote_types(leaves[i].dtype, torch.float32))
            slots[STEP][index.paths[i]] = leaf.new_zeros((), dtype=torch.int64)
            for slot, value in part.first_slots(real(leaf)).items():
                slots[slot][index.paths[i]] = _like(value, leaf)
        opt_state[name] = {COUNT: torch.zeros((), dtype=torch.int64, device=leaves[members[0]].device), **slots}
    return opt_state


@own_modes()
def update(
    program: Program, grads: Any, opt_state: Mapping[str, Any], params: Any, extra: Mapping[str, Any]
) -> tuple[Any, dict[str, dict[str, Any]]]:
    index, leaves = _read(params)
    numbers = {path: i for i, path in enumerate(index.paths)}
    _check_state(program, opt_state, numbers)
    given = read_gradients(index, grads, _expected(leaves))
    toggles = read_active(program, extra.get("active"))
    if any(toggle is not None for toggle in toggles.values()):
        raise TypeError("A spec's update takes only Python bools in active. Tensor toggles need make_train_step.")
    stages = [*program.clips, *(stage for part in program.parts for stage in part.clips + part.rules)]
    direct = {name: value for name, value in extra.items() if any(name in declared(s) for s in stages)}
    overrides = read_hyper(program, {**direct, **(extra.get("hyper") or {})})

    # An update is the difference of two weights, which float32 would round to the precision of the weight.
    reached = {name: [i for path in opt_state[name][STEP] if (i := numbers[path]) in given] for name in toggles}
    wide = {i: _wide(given[i]) for members in reached.values() for i in members}
    weights = {i: _wide(leaves[i]) for i in wide}
    updates: list[Any] = [Zero()] * len(leaves)
    new_state = {name: dict(slots) for name, slots in tree.map(torch.clone, dict(opt_state)).items()}
    for name, members in reached.items():
        slots, part = new_state[name], program.trained[name]
        device = slots[COUNT].device
        zero, one = constant(0.0, widest(device), device), constant(1.0, widest(device), device)
        squares = {i: send(grad.square().sum(), device) for i, grad in wide.items()}
        setting = Setting.at(program, name, overrides, slots[COUNT])
        gain = setting.gain(one, sum(squares.values(), zero), sum((squares[i] for i in members), zero))
        slots[COUNT] = slots[COUNT] + 1
        for i in members:
            path, before = index.paths[i], weights[i]
            slots[STEP][path] = slots[STEP][path] + 1
            coefficients = setting.coefficients(send(slots[STEP][path], device).to(one.dtype))
            own = {slot: _wide(slots[slot][path]) for slot in part.maths.slot_names}
            grad, weights[i], own = part.maths.apply(wide[i] * gain, before, own, coefficients)
            for slot, value in own.items():
                slots[slot][path] = _like(value, slots[slot][path])
            updates[i] += _like(weights[i] - before if part.optimizer else grad, leaves[i])
    return index.unflatten(updates), new_state


@own_modes()
def apply_updates(params: Any, updates: Any) -> Any:
    """`params + updates`, leaf by leaf, in the dtypes of `params`. A `Zero` or None leaves its leaf as it is."""
    index, leaves = _read(params)
    given = read_gradients(index, updates, _expected(leaves))
    return index.unflatten([(leaf + given[i]).to(leaf.dtype) if i in given else leaf for i, leaf in enumerate(leaves)])


def _read(params: Any) -> tuple[Index, list[Tensor]]:
    """As in optax, every place in the tree is a leaf of its own."""
    leaves, treespec = tree.flatten(params)
    paths = dotted_paths(treespec)
    for path, leaf in zip(paths, leaves):
        if not isinstance(leaf, Tensor):
            raise TypeError(
                f"The leaf {path!r} is {describe(leaf)}. Without a step, a spec takes a pytree of tensors, such as "
                "dict(model.named_parameters())."
            )
    return Index(treespec, tuple(range(len(leaves))), tuple((path,) for path in paths)), list(map(alias, leaves))


def _expected(leaves: list[Tensor]) -> Expected:
    return Expected([leaf.shape for leaf in leaves], [(leaf.device, leaf.is_complex()) for leaf in leaves])


def _check_state(program: Program, opt_state: Mapping[str, Any], numbers: Mapping[str, int]) -> None:
    expected = [f"{n}.{slot}" for n, part in program.trained.items() for slot in (COUNT, STEP, *part.maths.slot_names)]
    got = [f"{name}.{slot}" for name, slots in opt_state.items() for slot in slots]
    if set(got) != set(expected):
        raise mismatch("opt_state", expected, got)
    if lost := [path for slots in opt_state.values() for path in slots[STEP] if path not in numbers]:
        raise ValueError(f"params lacks {listing(lost)}, which opt_state has. Give update the tree that init got.")


def _wide(tensor: Tensor) -> Tensor:
    return real(alias(tensor)).to(widest(tensor.device))


def _like(value: Tensor, leaf: Tensor) -> Tensor:
    return (torch.view_as_complex(value.contiguous()) if leaf.is_complex() else value).to(leaf.dtype)
