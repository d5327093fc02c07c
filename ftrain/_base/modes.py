"""The modes that a step runs in: its own grad mode, and whether a transform or a trace encloses it."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import torch

from . import internals


@contextmanager
def step_modes() -> Iterator[None]:
    """Leave the caller's inference mode and autocast, and record no graph unless a transform needs one."""
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        for device_type in _autocast_device_types():
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        with torch.set_grad_enabled(is_differentiating()):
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


def check_not_capturing() -> None:
    """Refuse before any kernel is recorded: a cached constant made during a capture would never be filled."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "A step can't run inside torch.cuda.graph. It gives its counts, loss scale and buffers in new tensors, and "
            "seeds the generators on the host, so each replay would start from the same counts. For CUDA graphs, give "
            "make_train_step jit=True."
        )


_inside: ContextVar[bool] = ContextVar("inside a loss under autograd", default=False)


@contextmanager
def loss_under_autograd() -> Iterator[None]:
    token = _inside.set(True)
    try:
        yield
    finally:
        _inside.reset(token)


def is_transformed() -> bool:
    """Whether this call runs inside a torch.func transform, or inside the loss of an outer step, as in MAML."""
    return _inside.get() or internals.transform_level() > 0


def is_differentiating() -> bool:
    """Whether a derivative may be taken through this call, by `grad`, `jvp` or an outer step."""
    return _inside.get() or internals.has_grad_transform()
