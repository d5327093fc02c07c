"""Tensors as the step needs them: free of the caller's modes, and found wherever they are nested."""

import copy
import dataclasses
import enum
import functools
import types
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from . import _torch, tree

HALF_DTYPES = (torch.float16, torch.bfloat16)
CPU = torch.device("cpu")

OPAQUE = (str, bytes, int, float, type(None), type, enum.Enum, nn.Module, types.ModuleType, types.FunctionType)


@contextmanager
def own_modes() -> Iterator[None]:
    """Leave the caller's inference mode and autocast, and record no graph unless a transform needs one."""
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        for device_type in _autocast_device_types():
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        with torch.set_grad_enabled(_torch.is_differentiating()):
            yield


@functools.cache
def _autocast_device_types() -> tuple[str, ...]:
    accelerator = torch.accelerator.current_accelerator()
    return ("cpu", accelerator.type) if accelerator else ("cpu",)


_tracing = ContextVar("inside the trace of a whole step", default=False)
is_tracing = _tracing.get


@contextmanager
def tracing() -> Iterator[None]:
    """In here tensors have no values and no memory, and none may be cached."""
    token = _tracing.set(True)
    try:
        yield
    finally:
        _tracing.reset(token)


def alias(tensor: Tensor) -> Tensor:
    """The same memory as a new, ordinary tensor: no graph, no inference mode. A transform's tensor stays tracked."""
    if _torch.level_of(tensor) > 0:
        return tensor
    if not tensor.is_inference():
        return tensor.detach()
    if is_tracing() or tensor.layout != torch.strided or type(tensor) not in (Tensor, nn.Parameter):
        return tensor.detach().clone()
    with _torch.outside_transforms():
        ordinary = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return ordinary.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def address(tensor: Tensor) -> int:
    """Where a tensor's storage begins, through any transform. 0 if it has none."""
    try:
        storage = torch.func.debug_unwrap(tensor).untyped_storage()
        return id(storage) if is_tracing() else storage.data_ptr()
    except RuntimeError:
        return 0


def is_readable(tensor: Tensor) -> bool:
    """Whether Python can look at the value without waiting for a device or breaking a transform."""
    return tensor.is_cpu and not _torch.transform_level() and not is_tracing()


def widest(device: torch.device) -> torch.dtype:
    """The dtype for the arithmetic of hyperparameters: `1 - 0.9999` is off by 1.7e-4 in float32."""
    return torch.float32 if device.type == "mps" else torch.float64


def constant(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A 0-d tensor, made without a transfer. It is shared: never write to it, or hand it to the user."""
    return torch.full((), value, dtype=dtype, device=device) if is_tracing() else _constant(value, dtype, device)


def constants(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Likewise a vector, which is transferred once."""
    return torch.tensor(values, dtype=dtype, device=device) if is_tracing() else _constants(values, dtype, device)


@functools.lru_cache(maxsize=1024)
def _constant(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    with _torch.outside_transforms():
        return torch.full((), value, dtype=dtype, device=device)


@functools.lru_cache(maxsize=256)
def _constants(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with _torch.outside_transforms():
        return send(torch.tensor(values, dtype=dtype, device=CPU), device)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, without making the host wait for a GPU."""
    if tensor.device == device:
        return tensor
    if tensor.device.type == "cpu" and device.type == "cuda" and _torch.level_of(tensor) == -1 and not is_tracing():
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)
    return tensor.to(device)


def real(tensor: Tensor) -> Tensor:
    """A complex tensor as pairs of reals, which is how torch.optim steps it."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def as_bytes(tensor: Tensor) -> Tensor:
    """A vector of its bytes, in row-major order."""
    return tensor.resolve_conj().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def root(tensor: Tensor) -> Tensor:
    """The square root, with the derivative 0 at 0, so that differentiating through an optimizer stays finite."""
    if not torch.is_grad_enabled():
        return tensor.sqrt()
    zero = tensor == 0
    return torch.where(zero, 0.0, torch.where(zero, 1.0, tensor).sqrt())


def map_tensors(function: Callable[[Tensor], Tensor], value: Any, *, objects: bool = False) -> Any:
    """Apply `function` once to each tensor in `value`, copying only the containers in which something changes.

    It enters pytrees, subclasses of dict and list, `UserDict`s and dataclasses, and with `objects` the attributes of
    any other object but a module.
    """
    done: dict[int, tuple[Any, Any]] = {}

    def visit(node: Any) -> Any:
        if isinstance(node, OPAQUE):
            return node
        if id(node) not in done:
            done[id(node)] = (node, node)  # ends a cycle, and keeps the id from being reused
            done[id(node)] = (node, function(node) if isinstance(node, Tensor) else enter(node))
        return done[id(node)][1]

    def changes(items: Any) -> dict[Any, Any]:
        return {key: new for key, old in items if (new := visit(old)) is not old}

    def enter(node: Any) -> Any:
        if type(node) in (set, frozenset):
            return type(node)(map(visit, node)) if changes(enumerate(node)) else node
        if isinstance(node, dict | list | deque):
            items = changes(node.items() if isinstance(node, dict) else enumerate(node))
        else:
            children, treespec = tree.flatten(node, is_leaf=lambda child: child is not node)
            if not treespec.is_leaf():
                new = changes(enumerate(children))
                return treespec.unflatten([new.get(i, old) for i, old in enumerate(children)]) if new else node
            items = {}
        is_record = objects or dataclasses.is_dataclass(node) or isinstance(node, UserDict | UserList)
        fields = changes(attributes(node).items()) if is_record else {}
        if not items and not fields:
            return node
        twin = copy.copy(node)
        for key, item in items.items():
            twin[key] = item
        for name, attribute in fields.items():
            (setattr if isinstance(twin, types.SimpleNamespace) else object.__setattr__)(twin, name, attribute)
        return twin

    try:
        return visit(value)
    finally:
        visit = None  # type: ignore[assignment]  # its cycle would hold `function` and the tensors


def attributes(node: Any) -> dict[str, Any]:
    """Those in an object's `__dict__` and in its slots."""
    slots = [
        name
        for cls in type(node).__mro__
        if "__slots__" in vars(cls)
        for name, member in vars(cls).items()
        if isinstance(member, types.MemberDescriptorType) and hasattr(node, name)
    ]
    return {name: getattr(node, name) for name in slots} | dict(getattr(node, "__dict__", {}))
