"""The function mode that watches a loss's torch calls, and stops those that would change the state in silence."""

import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._base import internals
from .._base.modes import is_tracing
from .._base.tensors import HALF_DTYPES, address
from .compiled_upcast import call_compiled
from .data_flow import Tags
from .errors import weight_was_edited
from .in_place import HIDDEN_WRITES, RESHAPES, edits_first_argument, hidden_writes
from .inputs import Inputs
from .recurrent import RECURRENT, call_recurrent, is_flattening
from .upcast import ON_WEIGHTS, UPCAST_NAMES, Upcast

_NAMES = {"__set__", "numpy", "__array__", "to", "float", "grad", "backward", "data_ptr"}
_NAMES |= {*RESHAPES, *HIDDEN_WRITES, *RECURRENT}
"""The functions that a guard looks at, beside those that work in place."""


class _NeedsLook(dict[str, bool]):
    """For each function name, whether its calls take the guard's slow path."""

    def __missing__(self, name: str) -> bool:
        self[name] = name in _NAMES or edits_first_argument(name, {})
        return self[name]


_NEEDS_LOOK = _NeedsLook()
_is_compiling, _is_grad_enabled, _saved_tensor_hooks = (
    torch.compiler.is_compiling,
    torch.is_grad_enabled,
    internals.saved_tensor_hooks,
)


class Guard(TorchFunctionMode):
    """Refuses writes to the weights. `AutogradGuard` and `FuncGuard` add what each engine would get wrong.

    In half precision it also applies `Upcast`, since a second mode would double the cost of every call.

    Args:
        weights: What the loss was given, by leaf id.
        paths: Their names.
        inputs: The other tensors that it was given.
        upcast: None in float32.
    """

    def __init__(self, weights: Sequence[Tensor], paths: Sequence[str], inputs: Inputs, upcast: Upcast | None) -> None:
        self.weights, self.paths, self.inputs, self.upcast = weights, paths, inputs, upcast
        self.calls = 0
        self.looks_at_all = False
        """Whether every call takes the slow path."""
        self.pending_error: BaseException | None = None
        """What was raised, in case the loss catches it."""
        self.protects_weights, self.saw_reshape_in_place = True, False
        self.region: object = None
        """What the last call ran under, if not plain grad mode: a saved-tensor hook, or True for `no_grad`."""
        self._last_cast: tuple[Tensor, Tensor] | None = None
        """The last half weight that was cast to float32 without a graph, and the result."""
        self._last_conversion: tuple[object, weakref.ref[Tensor]] | None = None
        """The last constant vector that `to` converted, and the result."""
        self.recast_a_constant = False
        self.observers: Sequence[Tags] = ()
        """These see each call that takes the slow path."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        """This runs for every torch call, attribute reads included, so the usual path does as little as it can."""
        if _is_compiling():
            return call_compiled(func, args, kwargs or {}) if self.upcast else func(*args, **(kwargs or {}))
        self.calls += 1
        name = getattr(func, "__name__", "")
        if _NEEDS_LOOK[name] or self.looks_at_all or _saved_tensor_hooks() or not _is_grad_enabled():
            return self.checked_call(func, name, args, kwargs or {})
        if kwargs and (
            "out" in kwargs or kwargs.get("inplace") or kwargs.get("max_norm") is not None or kwargs.get("generator")
        ):
            return self.checked_call(func, name, args, kwargs)
        self.region = None
        if (upcast := self.upcast) and (
            name in UPCAST_NAMES
            or (name in ON_WEIGHTS and (kwargs or not upcast.masters.ids.isdisjoint(map(id, args))))
            or (name == "linear" and len(args) > 1 and args[1].dtype is torch.float32)
        ):
            return upcast.call(func, name, args, kwargs or {})
        try:
            return func(*args, **kwargs) if kwargs else func(*args)
        except (RuntimeError, TypeError) as error:
            if upcast is None:
                raise
            return upcast.retry(error, func, name, args, kwargs or {})

    def checked_call(self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The slow path."""
        if name == "__set__" and func.__self__.__name__ == "data":
            if self._changes_nothing(*args):
                return None
            if not self._recasts_constant(*args):
                self.refuse_if_weight(args[0], "an assignment to .data")
            self.on_data_assignment()
            if is_tracing() and not args[0].requires_grad:  # the trace would miss the assignment
                args[0].set_(args[1].detach().clone())
                return None
        elif edits_first_argument(name, kwargs):
            self._before_write(args[0] if args else next(iter(kwargs.values()), None), name)
        elif kwargs.get("out") is not None:
            self._before_write(kwargs["out"], f"{name}(out=...)")
        elif kwargs.get("max_norm") is not None and name.startswith("embedding"):
            self._before_write(args[1], f"{name}(max_norm=...)")
        elif name in HIDDEN_WRITES:
            self._before_write(hidden_writes(func, name, args, kwargs), name)
        elif name in ("numpy", "__array__"):
            self._last_conversion = None
        elif name in RESHAPES:
            self.saw_reshape_in_place = True
            self.inputs.note_write(args[0])
        elif name in RECURRENT:
            func = partial(call_recurrent, func)
        elif name == "data_ptr" and is_flattening():
            return 0
        result = self.call(func, name, args, kwargs)
        for observer in self.observers:
            what = getattr(func.__self__, "__name__", name) if name == "__get__" else name
            observer.observe(what, tensor_arguments(args, kwargs), result)
        if name in ("to", "float") and not torch.is_grad_enabled() and self._is_cast_to_master(args[0], result):
            self._last_cast = args[0], result
        elif name in ("to", "float") and result is not args[0] and not result.requires_grad:
            self._last_conversion = (_view_key(args[0]), weakref.ref(result)) if args[0].ndim == 1 else None
        return result

    def call(self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self.upcast.call(func, name, args, kwargs) if self.upcast else func(*args, **kwargs)

    def on_data_assignment(self) -> None:
        """Before `.data` is assigned on a tensor that is no weight."""

    def on_write(self, tensor: Tensor) -> None:
        """Before a write to a tensor that is no weight."""

    def stop(self, error: BaseException) -> NoReturn:
        """Raise a copy of `error`. Its traceback holds this guard, so keeping the one raised would make a cycle."""
        self.pending_error = self.pending_error or error
        raise copy.copy(error)

    @cached_property
    def addresses(self) -> set[int]:
        return set(map(address, self.weights)) - {0}

    def refuse_if_weight(self, target: Tensor, how: str) -> None:
        if self.protects_weights and address(target) in self.addresses:
            self.stop(weight_was_edited(self._path_of(target), f"by {how}"))

    def _before_write(self, targets: Any, how: str) -> None:
        self._last_conversion = None
        for target in targets if isinstance(targets, list | tuple) else (targets,):
            if isinstance(target, Tensor):
                self.refuse_if_weight(target, how)
                self.on_write(target)

    def _is_cast_to_master(self, weight: Tensor, cast: Tensor) -> bool:
        is_widened = weight.dtype in HALF_DTYPES and (cast.dtype, cast.device) == (torch.float32, weight.device)
        return is_widened and weight.requires_grad and any(weight is other for other in self.weights)

    def _changes_nothing(self, target: Tensor, value: Tensor) -> bool:
        """`Module.to` assigns each parameter its own value. So does `Module.float`, where that is float32."""
        weight, cast = self._last_cast or (None, None)
        if value is target or (isinstance(value, Tensor) and (key := _view_key(target)) and key == _view_key(value)):
            return True
        return target is weight and value is cast and not internals.was_written(value)

    def _recasts_constant(self, target: Tensor, value: Tensor) -> bool:
        """Quantized layers run `bias.data = bias.data.to(x.dtype)`. That changes only this pass's alias of the bias."""
        source, result = self._last_conversion or (None, None)
        if not source or not result or result() is not value or source != _view_key(target) or target.requires_grad:
            return False
        if internals.was_written(value) or not value.is_floating_point() or address(target) not in self.addresses:
            return False
        self.addresses.add(address(value))
        self.recast_a_constant = True
        return True

    def _path_of(self, view: Tensor) -> str:
        """The path of the last leaf of the same flat buffer that starts at or before the view."""

        def start(tensor: Tensor) -> int:
            return torch.func.debug_unwrap(tensor).data_ptr()

        near = [i for i, w in enumerate(self.weights) if address(w) == address(view) and start(w) <= start(view)]
        return self.paths[max(near, key=lambda i: start(self.weights[i]), default=0)]


def _view_key(tensor: Tensor) -> object:
    """Equal for two tensors that show the same memory in the same way. None for a tensor without plain memory."""
    if tensor.layout != torch.strided or tensor.is_nested or not (storage := address(tensor)):
        return None
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()


def tensor_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors among a torch call's arguments, and in its lists."""
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, Tensor)]
    return found
