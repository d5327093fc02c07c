"""Watches the torch calls of a loss for those that would give a wrong gradient, or change the state, in silence."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, NoReturn

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.nn.utils import stateless
from torch.overrides import TorchFunctionMode

from .. import tree
from .._base import internals
from .._base.tensors import HALF_DTYPES, address
from .detached_input import misses_a_path

_AUTOGRAD = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_ASSIGNMENTS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}
_KEEP_VALUES = {"requires_grad_", "detach_", "share_memory_", "squeeze_", "unsqueeze_", "t_", "transpose_"}
_RECOMPUTED = (
    "loss_fn runs {} inside its own functional_call. That puts the module's weights back before the backward pass "
    "recomputes with them, so the gradient would be wrong. Give step.init the module itself, and call the module in "
    "loss_fn."
)


class UnsupportedLossError(RuntimeError):
    """Something that no engine can do rightly."""


class NeedsAutograd(RuntimeError):
    """Something that torch.func would get wrong without saying so. The message completes "loss_fn ..."."""


class Guard(TorchFunctionMode):
    """Active during one forward pass, and during its backward pass if part of that is written in Python.

    Args:
        weights: What the loss was given, by leaf number.
        paths: Their names.
        borrowed: The user's other tensors that the loss can reach, where those are not copies.
        copies: The arguments that require grad and of which the loss has a copy, each after that copy.
        engine: `"func"`, `"autograd"`, or `"auto"` for torch.func with autograd to fall back on.
    """

    def __init__(
        self,
        weights: Sequence[Tensor],
        paths: Sequence[str],
        borrowed: Sequence[Tensor],
        copies: Sequence[tuple[Tensor, Tensor]],
        engine: str,
    ) -> None:
        super().__init__()
        self.weights, self.paths, self.borrowed, self.engine = weights, paths, borrowed, engine
        self.copies = copies
        self.level = None if engine == "autograd" else internals.transform_level()
        self.pending_error: RuntimeError | None = None
        """What was raised, in case the loss catches it."""
        self.unrecorded: dict[int, Tensor] = {}
        """Leaves that require grad and were used with grad mode off, as a reentrant checkpoint does at first."""
        self._region: object = None
        self._arrays: list[tuple[Tensor, Tensor]] = []
        """Weights that NumPy was given a copy of, each with that copy."""
        self._swapped: dict[nn.Module, dict[str, Tensor]] = {}
        """Modules that ran unrecorded inside a `functional_call`, with the weights that they held then."""
        self._widened: tuple[Tensor, Tensor] | None = None
        """The last half weight that was cast to float32 without a graph, and the result."""

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        for weight, exposed in self._arrays if error is None else ():
            if not torch.equal(weight, exposed):
                self._refuse_if_weight(weight, "writing to its NumPy array")

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if self.level is None:
            self._watch_recomputation(args)
            if func is torch.autograd.grad and self.copies:
                self._check_paths(args)
        elif name in ("grad", "backward", "custom_function_call"):
            self._check_derivative(func, name, args)
        if name in ("numpy", "__array__") and self.level is None and address(args[0]) in self._addresses:
            self._arrays.append((args[0], args[0].clone()))  # a write through NumPy is out of this guard's sight
            args = (self._arrays[-1][1], *args[1:])
        if name == "__set__" and func.__self__.__name__ == "data" and self._changes_nothing(*args):  # type: ignore[attr-defined]
            return None
        if name[-1:] == "_" or kwargs:
            self._check_edit(func, name, args, kwargs)
        if kwargs.get("sparse") and name.startswith("embedding") and (self.level or 0) > 1:
            kwargs = {**kwargs, "sparse": False}  # vmap has no sparse tensors, and the step wants a dense gradient
        result = func(*args, **kwargs)
        if name in ("to", "float") and not torch.is_grad_enabled() and self._is_master_dtype(args[0], result):
            self._widened = args[0], result
        return result

    def recomputation(self) -> AbstractContextManager[Any]:
        """For the backward pass, in which a custom `autograd.Function` may run a module again."""
        restored = [
            param
            for module, held in self._swapped.items()
            for name, param in module.named_parameters()
            if held.get(name) is not param
        ]
        return _Forbidding(restored) if restored else nullcontext()

    def _is_master_dtype(self, weight: Tensor, cast: Tensor) -> bool:
        is_widened = weight.dtype in HALF_DTYPES and (cast.dtype, cast.device) == (torch.float32, weight.device)
        return is_widened and weight.requires_grad and any(weight is own for own in self.weights)

    def _changes_nothing(self, target: Tensor, value: Tensor) -> bool:
        """`Module.to` assigns each parameter its own value. So does `Module.float`, where that is float32."""
        weight, cast = self._widened or (None, None)
        return value is target or (target is weight and value is cast and not internals.was_written(value))

    def _check_paths(self, args: Sequence[Any]) -> None:
        if misses_a_path(args[0], args[1], self.copies):
            self._object(
                UnsupportedLossError(
                    "loss_fn takes a derivative through a tensor that was computed from the input before the step, or "
                    "has that input both as an argument and from outside. A step cuts its arguments from their graphs, "
                    "so the derivative would miss a term. Pass only the input, and compute the rest from it in loss_fn."
                )
            )

    def _object(self, error: RuntimeError) -> NoReturn:
        """Raises a copy: its traceback holds this frame and this guard, and a cycle would hold the whole pass."""
        self.pending_error = self.pending_error or error
        raise copy.copy(error)

    def _check_derivative(self, func: Any, name: str, args: Sequence[Any]) -> None:
        if name == "custom_function_call" and self.engine == "auto":
            # Its backward may run the module again, and call autograd, out of this guard's sight.
            self._object(NeedsAutograd(f"uses the custom autograd.Function {args[0].__name__}"))
        if func in _AUTOGRAD:
            # A torch.func transform inside the loss calls autograd too, but on tensors that it has wrapped itself.
            levels = [internals.level_of(t) for t in tree.leaves(args[1:2]) if isinstance(t, Tensor)]
            if name == "backward" or not levels or any(-1 <= level <= (self.level or 0) for level in levels):
                self._object(NeedsAutograd("calls autograd itself"))

    def _check_edit(self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        first = args[0] if args else next(iter(kwargs.values()), None)
        if name == "__set__" and func.__self__.__name__ == "data":
            self._refuse_if_weight(first, "an assignment to .data")
            if self.level is not None:
                self._object(NeedsAutograd("assigns to a tensor's .data"))
        elif edits_first_argument(name, kwargs):
            self._refuse_if_weight(first, name)
            if self.level is not None and isinstance(first, Tensor) and address(first) in self._borrowed:
                self._object(NeedsAutograd("changes an argument, or a module's plain attribute, in place"))
        elif kwargs.get("out") is not None:
            self._refuse_if_weight(kwargs["out"], f"{name}(out=...)")
        elif kwargs.get("max_norm") is not None and name.startswith("embedding"):
            self._refuse_if_weight(args[1], f"{name}(max_norm=...)")

    @cached_property
    def _addresses(self) -> set[int]:
        return {address(weight) for weight in self.weights} - {0}

    @cached_property
    def _borrowed(self) -> set[int]:
        return {address(tensor) for tensor in self.borrowed} - {0}

    def _refuse_if_weight(self, targets: Any, how: str) -> None:
        for target in targets if isinstance(targets, list | tuple) else (targets,):
            if isinstance(target, Tensor) and address(target) in self._addresses:
                self._object(
                    UnsupportedLossError(
                        f"loss_fn tried to change the weight {self._path_of(target)!r} in place, by {how}. A step "
                        "changes weights only through its optimizer. Edit state.params between steps, work on a clone, "
                        "or make it a buffer. If this initializes a layer from data, run one forward pass before init."
                    )
                )

    def _path_of(self, view: Tensor) -> str:
        """The last leaf of the same buffer that starts at or before the view."""

        def start(tensor: Tensor) -> int:
            return torch.func.debug_unwrap(tensor).data_ptr()

        near = [i for i, w in enumerate(self.weights) if address(w) == address(view) and start(w) <= start(view)]
        return self.paths[max(near, key=lambda i: start(self.weights[i]), default=0)]

    def _watch_recomputation(self, args: Sequence[Any]) -> None:
        is_recording = torch.is_grad_enabled()
        if not is_recording:
            self.unrecorded.update({id(t): t for t in args if isinstance(t, Tensor) and t.requires_grad and t.is_leaf})
        region = internals.saved_tensor_hook() if is_recording else True
        if region is not self._region:
            self._region = region
            module, has_checkpoint = _functional_call() if region else (None, False)
            if has_checkpoint:
                self._object(UnsupportedLossError(_RECOMPUTED.format("activation checkpointing")))
            if module is not None and module not in self._swapped:
                self._swapped[module] = dict(module.named_parameters(remove_duplicate=False))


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


def edits_first_argument(name: str, kwargs: Mapping[str, Any]) -> bool:
    is_method = name[-1:] == "_" and name[-2:] != "__" and name not in _KEEP_VALUES
    return is_method or name in _ASSIGNMENTS or bool(kwargs.get("inplace"))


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
