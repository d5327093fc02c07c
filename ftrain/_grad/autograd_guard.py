"""The guard of the autograd engine: it looks after inner derivatives, recomputation, and the user's `.grad`s."""

import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

import torch.utils.checkpoint
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.utils import stateless
from torch.overrides import TorchFunctionMode

from .. import tree
from .._base import internals
from .._base.containers import map_tensors
from .._base.modes import NO_CONTEXT
from .._base.tensors import address, alias
from .detached_input import misses_a_path
from .errors import NeedsGuard, UnsupportedLossError
from .guard import Guard, tensor_arguments
from .inputs import Inputs
from .upcast import Upcast

_RECOMPUTED = (
    "loss_fn runs {} inside its own functional_call. That puts the module's weights back before the backward pass "
    "recomputes with them, so the gradient would be wrong. Give step.init the module itself, and call the module in "
    "loss_fn."
)


class AutogradGuard(Guard):
    """Active during the backward pass, and during the forward pass unless a `WeightSnapshot` takes its place."""

    def __init__(
        self,
        weights: Sequence[Tensor],
        paths: Sequence[str],
        inputs: Inputs,
        upcast: Upcast | None,
        replaces_inference_tensors: bool,
    ) -> None:
        super().__init__(weights, paths, inputs, upcast)
        self.replaces_inference_tensors = self.looks_at_all = replaces_inference_tensors
        self.in_backward, self.has_half_graph = False, False
        self.saw_backward = False
        """Whether the loss, or a hook of its graph, has called `backward()`."""
        self.accumulates = False
        """Whether the backward pass fills `.grad`s."""
        self.were_modules_changed: Callable[[], object] | None = None
        """Set if the forward pass ran without this guard."""
        self.twins: dict[int, Tensor] = {}
        """By the id of a leaf, the shared pass's leaf for the same weight, if that is another tensor."""
        self.casts: dict[int, Tensor] = {}
        """By the id of a float32 copy of a shared result, the original, from which another result was computed."""
        self.generators: dict[torch.Generator, Tensor] | None = None
        """For a shared pass: the user's own generators that it has drawn from, each with its state before that."""
        self.on_inner_error: Callable[[Exception], BaseException | None] = lambda error: None
        """Given the error of an inner derivative, returns what must stop the pass, even if the loss would catch it."""
        self._arrays: list[tuple[Tensor, Tensor]] = []
        """Weights that NumPy was given a copy of, each with that copy."""
        self._swapped: dict[nn.Module, dict[str, Tensor]] = {}
        """Modules that ran unrecorded inside a `functional_call`, with the weights that they held then."""
        self._foreign: dict[int, tuple[weakref.ref[Tensor], Tensor | None]] = {}
        """The leaves that are not the step's, and that `backward()` may reach, each with the `.grad` that it had."""

    def checked_call(self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not self.in_backward:
            self._watch_functional_call()
        elif self.looks_at_all and name not in ("__get__", "__set__"):
            self._watch_recomputation(tensor_arguments(args, kwargs))
        if self.generators is not None and (generator := kwargs.get("generator")):
            self.generators.setdefault(generator, generator.get_state())
        if self.replaces_inference_tensors and torch.is_grad_enabled() and name not in ("__get__", "__set__"):
            args, kwargs = map_tensors(lambda t: alias(t) if t.is_inference() else t, (tuple(args), dict(kwargs)))
        if func is torch.autograd.grad and self.inputs.detached and not self.in_backward:
            self._check_paths(args)
        if name in ("numpy", "__array__"):  # a write through NumPy is out of this guard's sight
            self.inputs.back_up(args[0])
            if self.protects_weights and address(args[0]) in self.addresses:
                self._arrays.append((args[0], args[0].clone()))
                args = (self._arrays[-1][1], *args[1:])
        return super().checked_call(func, name, args, kwargs)

    def call(self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self.saw_backward |= name == "backward"
        if func is not torch.autograd.backward and func is not torch.autograd.grad:
            return super().call(func, name, args, kwargs)
        try:
            if func is torch.autograd.grad and not (self.twins | self.casts).keys().isdisjoint(map(id, args[1])):
                return self._differentiate_with_twins(args[0], args[1], kwargs)
            return self._differentiate(func, args, kwargs)
        except (RuntimeError, ValueError) as error:
            if reason := self.on_inner_error(error):
                self.stop(reason)
            raise

    def adopt(self, shared: "AutogradGuard") -> None:
        """Also look after the shared pass's weights, since the backward pass will go through its graph."""
        self._weight_ids.update(map(id, shared.weights))
        self._swapped |= shared._swapped
        self.has_half_graph = bool(shared.upcast)

    def on_write(self, tensor: Tensor) -> None:
        self.inputs.back_up(tensor)

    def check_arrays(self) -> None:
        for weight, copy in self._arrays:
            if not torch.equal(weight, copy):
                self.refuse_if_weight(weight, "writing to its NumPy array")

    def forbid_swapped_weights(self) -> AbstractContextManager[Any]:
        """For the backward pass, in which a custom `autograd.Function` may run a module again."""
        restored = [
            param
            for module, held in self._swapped.items()
            for name, param in module.named_parameters()
            if held.get(name) is not param
        ]
        return _Forbidding(restored) if restored else NO_CONTEXT

    @contextmanager
    def preserve_grads(self, leaves: Iterable[Tensor]) -> Iterator[Callable[[], set[int]]]:
        """Around `backward()`: keep the `.grad` of the user's tensors, among `leaves` and in recomputed blocks.

        Yields a function that gives the ids of the user's tensors that have been sent a gradient.
        """
        self.accumulates = self.looks_at_all = True
        try:
            for leaf in leaves:
                self._set_grad_aside(leaf)
            yield lambda: {id(leaf) for leaf, _ in self._foreign_leaves() if leaf.grad is not None}
        finally:
            for leaf, grad in self._foreign_leaves():
                leaf.grad = grad

    @cached_property
    def _weight_ids(self) -> set[int]:
        return set(map(id, self.weights))

    def _foreign_leaves(self) -> list[tuple[Tensor, Tensor | None]]:
        return [(leaf, grad) for reference, grad in self._foreign.values() if (leaf := reference()) is not None]

    def _set_grad_aside(self, leaf: Tensor) -> None:
        is_known = id(leaf) in self._foreign and self._foreign[id(leaf)][0]() is leaf
        if not is_known and id(leaf) not in self._weight_ids:
            self._foreign[id(leaf)] = weakref.ref(leaf), leaf.grad  # weakly, as a checkpoint's inputs are leaves too
            leaf.grad = None

    def _watch_recomputation(self, tensors: list[Tensor]) -> None:
        is_recomputing = self.accumulates or torch.is_grad_enabled()
        if self.were_modules_changed and is_recomputing:  # a `functional_call` may have swapped weights unseen
            uses_others = any(isinstance(t, nn.Parameter) and id(t) not in self._weight_ids for t in tensors)
            if uses_others or self._were_modules_changed:
                self.stop(NeedsGuard())
        for tensor in tensors if torch.is_grad_enabled() and self.accumulates else ():
            if tensor.requires_grad and tensor.is_leaf and internals.level_of(tensor) == -1:
                self._set_grad_aside(tensor)

    @cached_property
    def _were_modules_changed(self) -> bool:
        return bool(self.were_modules_changed and self.were_modules_changed())

    def _watch_functional_call(self) -> None:
        hooks = internals.saved_tensor_hooks()
        region = hooks and hooks[0] if torch.is_grad_enabled() else True
        if region is not self.region:
            self.region = region
            module, has_checkpoint = _functional_call() if region else (None, False)
            if has_checkpoint:
                self.stop(UnsupportedLossError(_RECOMPUTED.format("activation checkpointing")))
            if module is not None and module not in self._swapped:
                self._swapped[module] = dict(module.named_parameters(remove_duplicate=False))

    def _check_paths(self, args: Sequence[Any]) -> None:
        if misses_a_path(args[0], args[1], self.inputs.detached):
            self.stop(
                UnsupportedLossError(
                    "loss_fn takes a derivative through a tensor that was computed from the input before the step, or "
                    "has that input both as an argument and from outside. A step cuts its arguments from their graphs, "
                    "so the derivative would miss a term. Pass only the input, and compute the rest from it in loss_fn."
                )
            )

    def _differentiate(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """An inner backward pass may recompute a checkpointed block, so it needs this mode too.

        A mode is off while it handles a call. Given edges instead of tensors, autograd doesn't come back to it.
        """
        if not (self.upcast or self.in_backward or self.has_half_graph):
            return func(*args, **kwargs)
        tensors = [t for t in tree.leaves((args, kwargs.get("inputs"))) if isinstance(t, Tensor)]
        if kwargs.get("inputs") or kwargs.get("is_grads_batched") or not all(map(_is_recorded, tensors)):
            return func(*args, **kwargs)
        edges = [[get_gradient_edge(t) if isinstance(t, Tensor) else t for t in group] for group in args]
        is_filled = kwargs.get("materialize_grads")
        with self:
            grads = func(*edges, **{**kwargs, "materialize_grads": False} if is_filled else kwargs)
        if not is_filled:
            return grads
        pairs, create_graph = zip(grads, args[1]), kwargs["create_graph"]
        return tuple(torch.zeros_like(x, requires_grad=create_graph) if grad is None else grad for grad, x in pairs)

    def _differentiate_with_twins(self, outputs: Any, inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        twins = {k: self.twins[id(x)] for k, x in enumerate(inputs) if id(x) in self.twins}
        args = outputs, (*(self.casts.get(id(x), x) for x in inputs), *twins.values())
        grads = list(self._differentiate(torch.autograd.grad, args, {**kwargs, "allow_unused": True}))
        for k, grad in zip(twins, grads[len(inputs) :]):
            grads[k] = sum_of_grads(grads[k], grad)
        if not kwargs.get("allow_unused") and any(grad is None for grad in grads[: len(inputs)]):
            raise RuntimeError("An input of autograd.grad was not used in the graph. Pass allow_unused=True.")
        return tuple(
            grad.to(x.dtype) if isinstance(x, Tensor) and grad is not None else grad for grad, x in zip(grads, inputs)
        )


def sum_of_grads(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first.to_dense() + second.to_dense()


class _Forbidding(TorchFunctionMode):
    """Refuses to compute with the parameters that a `functional_call` has put back."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        super().__init__()
        self.ids = set(map(id, params))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        is_computed = isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size)
        if is_computed and any(id(leaf) in self.ids for leaf in tree.leaves((args, dict(kwargs)))):
            raise UnsupportedLossError(_RECOMPUTED.format("an autograd.Function that uses the module in its backward"))
        return result


def _is_recorded(tensor: Tensor) -> bool:
    """Whether plain autograd tracks the tensor, rather than a transform."""
    return tensor.requires_grad and not tensor.is_nested and internals.level_of(tensor) == -1


def _functional_call() -> tuple[nn.Module | None, bool]:
    """The module of the innermost running `functional_call`, and whether a checkpoint runs inside any."""
    frame, in_checkpoint, module = inspect.currentframe(), False, None
    while frame := frame and frame.f_back:
        code = frame.f_code
        if code.co_filename == torch.utils.checkpoint.__file__ or code.co_qualname == "CheckpointFunction.forward":
            in_checkpoint = True
        elif code.co_filename == stateless.__file__:
            module = frame.f_locals.get("module") if module is None else module
            if in_checkpoint:
                return module, True
    return module, False
