"""`TrainState`: the value that a step takes and returns."""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from .. import _torch, tree
from .._brief import or_apology
from .._messages import describe, listing
from .._nesting import check_not_nested
from .._paths import register_node
from .._precision import check_weight
from .._tables import Table
from .._tensors import alias, own_modes
from .contents import Contents
from .layout import Layout, Structure
from .named import FIELDS, absorb, export
from .summary import Summary

_KEEP: Any = object()


class TrainState:
    """Everything that changes in training, made by `step.init`. It is a pytree, and can be pickled and copied.

    Editing the tensors or dicts that it hands out changes this state, and no other. Frozen leaves are the exception:
    every state shares them with what `init` was given.
    """

    __slots__ = ("__weakref__", "_contents", "_first_params", "_is_traced", "_layout", "_legacy", "_named")

    _layout: Layout
    _contents: Contents | None
    """None if the state was unflattened, and so has named tensors only, or was donated, and has nothing."""
    _named: dict[str, Any]
    """The fields that the user has seen. They overrule `_contents`."""
    _first_params: list[Any]
    _is_traced: bool
    _legacy: list[Any]
    """Shared by a donated state and the next one until that is first used: a weak reference to it, and its contents."""

    def __init__(self) -> None:
        raise TypeError("A TrainState comes from step.init(params).")

    @property
    def params(self) -> Any:
        """The master weights, in the shape given to `init`. A module stands as the dict of its `named_parameters()`."""
        return self._field("params")

    @property
    def buffers(self) -> Any:
        """The modules' buffers, shaped likewise."""
        return self._field("buffers")

    @property
    def opt_state(self) -> dict[str, dict[str, Any]]:
        """`opt_state[partition][slot][path]`, and `opt_state[partition]["count"]`."""
        return self._field("opt_state")

    @property
    def loss_scale(self) -> Any:
        """The scale that the next step will use: a 0-d tensor, or with a dict of losses, a dict of them."""
        return self._field("loss_scale")

    @property
    def step(self) -> Tensor:
        """The calls so far, skipped ones included. It stays on the CPU, since it seeds the generators."""
        return self._field("step")

    @own_modes()
    def replace(
        self, *, params: Any = _KEEP, buffers: Any = _KEEP, opt_state: Any = _KEEP, loss_scale: Any = _KEEP
    ) -> "TrainState":
        """A new state with copies of the given fields, each shaped as this state's is."""
        check_not_nested("state.replace")
        given = {"params": params, "buffers": buffers, "opt_state": opt_state, "loss_scale": loss_scale}
        if loss_scale is not _KEEP and not self._layout.dynamic:
            raise ValueError("This state's loss scale is static. Give make_train_step another loss_scale instead.")
        old = self._current()
        fields = {field: self._flat(field, value) for field, value in given.items() if value is not _KEEP}
        new = absorb(self._layout, old, fields).separated(old)
        if params is not _KEEP and not _torch.transform_level():
            weights = new.weights()
            for i in self._layout.parts_of:
                check_weight(self._layout.paths[i], weights[i], self._layout.leaves[i].half)
        if loss_scale is not _KEEP and not _torch.transform_level():
            for scale in (state.scale for state in new.scales.values()):
                if not 0 < scale < torch.inf:
                    raise ValueError(f"loss_scale must be positive and finite, not {scale.item()}.")
        return TrainState._of(new)

    def to(self, device: torch.device | str | int) -> "TrainState":
        """A new state on `device`. The modules stay where they are."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"state.to takes a device, not {device!r}. The precision is an argument of the step.")
        return self._copied(lambda tensor, copy: tensor.to(device, copy=copy))

    def __deepcopy__(self, memo: Any) -> "TrainState":
        """The copy has the same modules, so that `write_back` of a best state so far reaches them."""
        return self._copied(lambda tensor, copy: tensor.clone() if copy else tensor)

    def __copy__(self) -> "TrainState":
        return self.replace()

    def __reduce__(self) -> tuple[Any, ...]:
        fields, structure = self._flatten()
        return _unflatten, (tree.map(_compact, fields), structure)

    def __repr__(self) -> str:
        return "\n".join(map(str, or_apology(self, self._tables)))

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in or_apology(self, self._tables))

    def _tables(self) -> list[Table]:
        if self._contents is not None or self._named:
            return Summary(self._layout, self._contents, self._named).tables()
        if self._lost_heir():
            return [Table("TrainState(donated)", notes=["The step's result was dropped: step.init(state) gives it."])]
        return [Table("TrainState(donated)", notes=["A step has overwritten it. Use the state that the step gave."])]

    @staticmethod
    def _of(contents: Contents) -> "TrainState":
        state = object.__new__(TrainState)
        state._hold(contents.layout, contents)
        return state

    def _hold(self, layout: Layout, contents: Contents | None) -> None:
        """With None, the state is spent."""
        self._layout, self._contents, self._named, self._first_params = layout, contents, {}, []
        self._is_traced, self._legacy = _torch.transform_level() > 0, []

    def _bequeath(self, heir: "TrainState") -> None:
        """A Ctrl-C can land after a step has returned and before its result is assigned."""
        self._legacy = heir._legacy = [weakref.ref(heir), heir._contents]

    def _lost_heir(self) -> Contents | None:
        """The contents of the state that this one was donated for, if that was dropped unused."""
        return self._legacy[1] if self._legacy and self._legacy[0]() is None else None

    def _current(self) -> Contents:
        """The contents, with every edit that the user has made."""
        if not self._named:
            return self._unspent()
        if isinstance(calls := self._named.get("step"), Tensor) and calls.ndim:
            raise ValueError(
                f"This is a stack of {len(calls)} states. Step it inside torch.func.vmap, or take one out with "
                "ftrain.member(stack, index)."
            )
        fields = {field: self._flat(field, value) for field, value in self._named.items()}
        return absorb(self._layout, self._contents, fields)

    def _unspent(self) -> Contents:
        if self._lost_heir():
            raise RuntimeError(
                "This state was donated to a step (donate=True) whose result was dropped, perhaps by a Ctrl-C. Nothing "
                "is lost: state = step.init(state) gives that result."
            )
        if self._contents is None:
            raise RuntimeError(
                "This state was donated to a step (donate=True), which has overwritten it. Use the state that the "
                "step returned. To keep an old one, copy.deepcopy it first, or use donate=False."
            )
        self._legacy.clear()
        return self._contents

    def _field(self, field: str) -> Any:
        if field not in self._named:
            with nullcontext() if self._is_traced else _torch.outside_transforms(), own_modes():
                self._show(field, export(self._unspent(), field))
        return self._named[field]

    def _show(self, field: str, flat: Any) -> None:
        model = self._layout.model
        if field == "params":
            self._first_params = [flat[path] for path in model.index.paths]
            flat = model.index.unflatten(self._first_params)
        self._named[field] = model.buffer_tree(flat) if field == "buffers" else flat

    def _flat(self, field: str, value: Any) -> Any:
        model = self._layout.model
        if field == "params":
            return dict(zip(model.index.paths, model.index.flatten(value, "params", self._untie)))
        return model.flat_buffers(value) if field == "buffers" else value

    def _untie(self, i: int, values: list[Any]) -> Any:
        """An assignment under one name of a tied leaf holds for all."""
        new = [value for value in values if not self._first_params or value is not self._first_params[i]] or values
        if not all(_agree(new[0], other) for other in new[1:]):
            raise ValueError(
                f"{listing(self._layout.model.index.names[i])} are one tied leaf, but were given different values. "
                "Give them the same tensor, or call init again to part them."
            )
        return new[0]

    def _flatten(self) -> tuple[dict[str, Any], Structure]:
        return {field: self._flat(field, self._field(field)) for field in FIELDS}, Structure.of(self._layout)

    @own_modes()
    def _copied(self, move: Callable[[Tensor, bool], Tensor]) -> "TrainState":
        fields, structure = self._flatten()
        frozen = {self._layout.paths[i] for i in self._layout.frozen}

        def copied(path: tuple[Any, ...], value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if path[0] in ("step", "seed"):
                return value.clone()
            return move(alias(value), not (path[0] == "params" and path[1] in frozen))

        return _unflatten(tree.map_with_path(copied, fields), structure)


def check_state(state: Any, caller: str) -> None:
    if not isinstance(state, TrainState):
        is_pair = isinstance(state, tuple) and any(isinstance(item, TrainState) for item in state)
        remedy = "A step returns a pair: state, info = step(...)." if is_pair else "Make one with step.init(params)."
        raise TypeError(f"{caller} takes a TrainState, not {describe(state)}. {remedy}")


def _unflatten(fields: dict[str, Any], structure: Structure) -> TrainState:
    state = object.__new__(TrainState)
    state._hold(structure.layout, None)
    for field in FIELDS:
        state._show(field, fields[field])
    return state


def _agree(a: Any, b: Any) -> bool:
    if a is b:
        return True
    are_tensors = isinstance(a, Tensor) and isinstance(b, Tensor)
    return are_tensors and a.shape == b.shape and not _torch.transform_level() and torch.equal(a, b)


def _compact(value: Any) -> Any:
    """Pickling a view writes its whole storage."""
    is_dense = type(value) is Tensor and value.layout == torch.strided
    return value.clone() if is_dense and value.untyped_storage().nbytes() > value.nbytes else value


register_node(TrainState, TrainState._flatten, _unflatten)
