"""Watches the torch calls of a loss for those that would give a wrong gradient, or change the state, in silence."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.nn.utils import stateless
from torch.overrides import TorchFunctionMode

from .. import _torch, tree
from .._tensors import address

_AUTOGRAD = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_ASSIGNMENTS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}
_KEEP_VALUES = {"requires_grad_", "detach_", "share_memory_", "squeeze_", "unsqueeze_", "t_", "transpose_"}


class Refusal(RuntimeError):
    """Something that no engine can do rightly."""


class NeedsAutograd(RuntimeError):
    """Something that torch.func would get wrong without saying so. The message completes "loss_fn ..."."""


class Guard(TorchFunctionMode):
    """Active during one forward pass.

    Args:
        weights: What the loss was given, by leaf number.
        paths: Their names.
        borrowed: The user's other tensors that the loss can reach, where those are not copies.
        engine: `"func"`, `"autograd"`, or `"auto"` for torch.func with autograd to fall back on.
    """

    def __init__(
        self, weights: Sequence[Tensor], paths: Sequence[str], borrowed: Sequence[Tensor], engine: str
    ) -> None:
        super().__init__()
        self.weights, self.paths, self.borrowed, self.engine = weights, paths, borrowed, engine
        self.level = None if engine == "autograd" else _torch.transform_level()
        self.objection: RuntimeError | None = None
        """What was raised, in case the loss catches it."""
        self.unrecorded: dict[int, Tensor] = {}
        """Leaves that require grad and were used with grad mode off, as a reentrant checkpoint does at first."""
        self._region: object = None
        self._arrays: list[tuple[Tensor, Tensor]] = []
        """Weights that NumPy was given a copy of, each with that copy."""

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        for weight, lent in self._arrays if error is None else ():
            if not torch.equal(weight, lent):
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
        elif name in ("grad", "backward", "custom_function_call"):
            self._check_derivative(func, name, args)
        if name in ("numpy", "__array__") and self.level is None and address(args[0]) in self._addresses:
            self._arrays.append((args[0], args[0].clone()))  # a write through NumPy is out of this guard's sight
            args = (self._arrays[-1][1], *args[1:])
        if name[-1:] == "_" or kwargs:
            self._check_edit(func, name, args, kwargs)
        return func(*args, **kwargs)

    def _object(self, error: RuntimeError) -> NoReturn:
        """Raises a copy: its traceback holds this frame and this guard, and a cycle would hold the whole pass."""
        self.objection = self.objection or error
        raise copy.copy(error)

    def _check_derivative(self, func: Any, name: str, args: Sequence[Any]) -> None:
        if name == "custom_function_call" and self.engine == "auto":
            # Its backward may run the module again, and call autograd, out of this guard's sight.
            self._object(NeedsAutograd(f"uses the custom autograd.Function {args[0].__name__}"))
        if func in _AUTOGRAD:
            # A torch.func transform inside the loss calls autograd too, but on tensors that it has wrapped itself.
            levels = [_torch.level_of(t) for t in tree.leaves(args[1:2]) if isinstance(t, Tensor)]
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
                    Refusal(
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
        region = _torch.saved_tensor_hook() if is_recording else True
        if region is not self._region:
            self._region = region
            if region and _is_checkpoint_inside_functional_call():
                self._object(
                    Refusal(
                        "loss_fn runs activation checkpointing inside its own functional_call. That puts the module's "
                        "weights back before the backward pass recomputes with them, so the gradient would be wrong. "
                        "Give step.init the module itself, and call the module in loss_fn."
                    )
                )


def edits_first_argument(name: str, kwargs: Mapping[str, Any]) -> bool:
    is_method = name[-1:] == "_" and name[-2:] != "__" and name not in _KEEP_VALUES
    return is_method or name in _ASSIGNMENTS or bool(kwargs.get("inplace"))


def _is_checkpoint_inside_functional_call() -> bool:
    frame, in_checkpoint = inspect.currentframe(), False
    while frame := frame and frame.f_back:
        code = frame.f_code
        if code.co_filename == torch.utils.checkpoint.__file__ or code.co_qualname == "CheckpointFunction.forward":
            in_checkpoint = True
        elif in_checkpoint and code.co_filename == stateless.__file__:
            return True
    return False
