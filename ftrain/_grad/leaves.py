"""The tensors that a loss gets for its weights: private aliases that pass for the modules' parameters."""

import itertools
import operator
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import compress, repeat
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from .._base import internals
from .._base.errors import warn
from .._base.tensors import HALF_DTYPES, address, alias
from .._state.packed import PackedState

ConstantCache: TypeAlias = list[list[Any]]
"""The last pass's weights and its constant leaves, each by leaf id, so that the losses of one step share those."""
_requires_grad = operator.attrgetter("requires_grad")


class LeafMaker:
    """Makes the leaves for one forward pass. `parameters` are the modules' own, by leaf id."""

    def __init__(
        self, packed: PackedState, parameters: Mapping[int, nn.Parameter], is_half: bool, is_eager: bool
    ) -> None:
        self.packed, self.parameters, self.is_half, self.is_eager = packed, parameters, is_half, is_eager
        self.recast = packed.layout.recast
        self.reused: dict[int, Tensor] = {}
        """The leaves that come from the shared pass, and so have their hooks already."""

    def for_autograd(self, weights: Sequence[Tensor], wrt: Sequence[int]) -> dict[int, Tensor]:
        """New leaves that require grad, and that nobody else has, beside those in `reused`."""
        wrt = list(itertools.filterfalse(self.reused.__contains__, wrt)) if self.reused else wrt
        tensors = list(map(weights.__getitem__, wrt))
        if len(self.parameters) == len(weights) and set(map(type, tensors)) == {Tensor}:
            return dict(zip(wrt, map(internals.make_parameter, tensors, repeat(True)))) | self.reused
        return {
            i: nn.Parameter(alias(t)) if i in self.parameters else alias(t).requires_grad_()
            for i, t in zip(wrt, tensors)
        } | self.reused

    def complete(
        self, weights: Sequence[Tensor], wrt: Mapping[int, Tensor], cache: ConstantCache | None
    ) -> list[Tensor]:
        """Every leaf by id: those in `wrt`, and a constant for each other weight."""
        count = len(weights)
        if cache and not any(map(_requires_grad, cache[1])):  # a loss may have turned that on
            stale: Sequence[int]
            kept: Sequence[Tensor]
            stale, kept = list(compress(range(count), map(operator.is_not, weights, cache[0]))), cache[1]
        else:
            stale, kept = range(count), weights
        new = self._constants(weights, list(itertools.filterfalse(wrt.__contains__, stale))) if len(wrt) < count else {}
        leaves = list(map((new | wrt).get, range(count), kept))  # type: ignore[operator]
        self._mimic_parameters({i: wrt[i] for i in wrt.keys() - self.reused.keys()} if self.reused else wrt)
        if cache is not None:
            cache[:] = list(weights), list(leaves)
            for i in wrt:
                cache[0][i], cache[1][i] = None, weights[i]
        return leaves

    def _constants(self, weights: Sequence[Tensor], leaf_ids: list[int]) -> dict[int, Tensor]:
        tensors = list(map(weights.__getitem__, leaf_ids))
        kinds = {*map(type, tensors), *map(type, map(self.parameters.get, leaf_ids))}
        may_upcast = self.recast or (self.is_half and self.packed.layout.has_frozen_halves)
        if not self.is_eager or may_upcast or kinds != {Tensor, nn.Parameter}:
            return {i: self._constant(i, tensor) for i, tensor in zip(leaf_ids, tensors)}
        leaves: dict[int, Any] = dict(zip(leaf_ids, map(internals.make_parameter, tensors, repeat(False))))
        self._mimic_parameters(leaves)
        return leaves

    def _mimic_parameters(self, leaves: Mapping[int, Tensor]) -> None:
        """`_mimic_parameter` for each leaf, without a Python call for each where all are plain."""
        parameters = list(map(self.parameters.get, leaves))
        are_plain = {*map(type, parameters), *map(type, leaves.values())} == {nn.Parameter}
        if not are_plain or any(itertools.chain.from_iterable(map(internals.hooks_of, parameters))):  # type: ignore[arg-type]
            for i, leaf in leaves.items():
                self._mimic_parameter(i, leaf)
        elif any(attributes := list(map(vars, parameters))):
            deque(map(dict.update, map(vars, leaves.values()), attributes), 0)

    def in_float32(self, tensor: Tensor, is_norm: bool) -> Tensor:
        """A model whose masters became float32 runs as a float32 model. So does a norm layer under autocast."""
        is_half_norm = is_norm and self.is_half and tensor.dtype in HALF_DTYPES
        return tensor.float() if is_half_norm or tensor.dtype in self.recast else tensor

    @property
    def upcast_dtypes(self) -> set[torch.dtype]:
        """The dtypes that some masters had before they became float32, and that autocast won't convert."""
        return self.recast.difference(HALF_DTYPES) if self.is_half else self.recast

    def _constant(self, i: int, weight: Tensor) -> Tensor:
        parameter = self.parameters.get(i)
        is_subclass = parameter is not None and type(parameter) is not nn.Parameter and not parameter.requires_grad
        if parameter is not None and is_subclass and address(parameter) == address(weight):
            return parameter  # such as a quantized weight, whose layer needs the very object
        leaf = alias(weight)
        if i in self.packed.frozen:
            is_norm = parameter is not None and self.packed.layout.model.owners[i][0].is_norm
            leaf = self.in_float32(leaf, is_norm) if is_norm or leaf.dtype in self.upcast_dtypes else leaf
        return self._mimic_parameter(i, leaf.view_as(leaf) if leaf is weight else leaf)

    def _mimic_parameter(self, i: int, leaf: Tensor) -> Tensor:
        """Give a leaf the class, attributes and gradient hooks of the module's own parameter."""
        if (parameter := self.parameters.get(i)) is None:
            return leaf
        if attributes := vars(parameter):
            vars(leaf).update(attributes)
        if type(leaf) is not nn.Parameter:
            internals.pass_as_parameter(leaf)
        if leaf.requires_grad:
            if internals.has_accumulation_hooks(parameter):
                warn(
                    f"The post-accumulate-grad hook of {self.packed.layout.paths[i]!r} never runs, since a step fills "
                    "no .grad. Remove it, or use register_hook, which can change the gradient."
                )
            for hook in internals.gradient_hooks(parameter):
                leaf.register_hook(partial(_call_hook, hook, parameter.dtype) if leaf.dtype in HALF_DTYPES else hook)
        return leaf


def _call_hook(hook: Callable[[Tensor], Any], dtype: torch.dtype, grad: Tensor | None) -> Tensor | None:
    """Call a parameter's hook on the gradient of its half copy, in the dtype that the hook was written for."""
    if grad is None:
        return None
    given = grad.to(dtype)
    result = hook(given)
    return (given if result is None else result).to(grad.dtype)
