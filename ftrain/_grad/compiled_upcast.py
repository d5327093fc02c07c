"""`Upcast` for the calls inside a `torch.compile`d region, which can't read an address or retry a call.

The compiler traces this code, and a graph break in it derails the compiled function. So it tells functions by identity
and weights by class, and uses only the plainest Python.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._base.tensors import HALF_DTYPES
from .._state.codecs import Corrected
from .in_place import edits_first_argument
from .masters import ARITHMETIC, MASTER


def _functions(names: str) -> set[Any]:
    spaces = (torch, Tensor, nn.functional, torch.linalg, torch.fft, operator)
    found = (getattr(space, name, None) for space in spaces for name in names.split())
    return set(filter(callable, found))  # `torch.fft` is a module, which torch 2.11's compiler can't hash


FFTS = [f"{kind}fft{dims}" for kind in ("", "i", "r", "ir", "h", "ih") for dims in ("", "2", "n")]
_IN_FLOAT32 = _functions(" ".join(FFTS)) | _functions("polar stft")
_EMBEDDINGS = {nn.functional.embedding, nn.functional.embedding_bag}
_INDEXING = _functions("__getitem__")
_LOOK_UPS = _functions("gather take take_along_dim index_select repeat_interleave") | _INDEXING
_PENALTIES = _functions("square pow __pow__ abs __abs__ exp sum mean var std norm vector_norm matrix_norm matrix_exp")
_PENALTIES |= _functions("trace")
_PRODUCTS = _functions("mul __mul__")
_CONTRACTIONS = _functions("linear matmul __matmul__ mm bmm addmm baddbmm einsum conv1d conv2d conv3d")
"""These need one dtype, and get it from autocast where that is on."""
_BLENDS = _functions("lerp scatter scatter_add index_add index_copy masked_scatter")
_ASSIGNMENTS = _functions("__setitem__ index_put_ scatter_ scatter_add_ index_add_ index_copy_ masked_scatter_")
_ARITHMETIC = _functions(" ".join(name for name in ARITHMETIC if not edits_first_argument(name, {}))) | _PENALTIES
_ARITHMETIC |= _functions("float double")
_ALL = _ARITHMETIC | _EMBEDDINGS | _LOOK_UPS | _PENALTIES | _PRODUCTS | _CONTRACTIONS | _BLENDS | _ASSIGNMENTS
_ALL |= _IN_FLOAT32
_CORRECTED = {dtype: Corrected(dtype) for dtype in HALF_DTYPES}


def call_compiled(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if func is nn.functional.binary_cross_entropy:
        with torch.autocast(args[0].device.type, enabled=False):
            return func(*_cast(args, torch.promote_types(args[0].dtype, torch.float32)), **kwargs)
    if func not in _ALL or not args or "out" in kwargs or "dtype" in kwargs:
        return func(*args, **kwargs)
    halves = [x for x in args if isinstance(x, Tensor) and x.dtype in HALF_DTYPES]
    if not halves:
        return func(*args, **kwargs)
    if func in _IN_FLOAT32:
        return func(*_cast([_widened(x) for x in args], torch.float32), **kwargs)
    if func in _ARITHMETIC and any(hasattr(x, MASTER) for x in halves):
        return func(*[_widened(x) for x in args], **kwargs)
    weights = [x for x in halves if isinstance(x, nn.Parameter) and x.requires_grad]
    is_on_weight = len(weights) > 0 and weights[0] is args[0]
    device = halves[0].device.type
    is_mixed = any(isinstance(x, Tensor) and x.dtype == torch.float32 for x in args)
    if func in _EMBEDDINGS or func in _LOOK_UPS:
        is_table = halves[0].requires_grad if func in _EMBEDDINGS else is_on_weight
        if is_table and (func not in _INDEXING or _picks_rows(args[1])) and kwargs.get("max_norm") is None:
            return func(*_cast(args, torch.float32), **kwargs).to(halves[0].dtype)
    elif func in _PENALTIES or func in _PRODUCTS:
        if is_on_weight and (func in _PENALTIES or len(weights) == 2):
            args = _cast(args, torch.float32)
    elif func in _ASSIGNMENTS:
        args = _cast(args, args[0].dtype) if is_mixed and args[0].is_floating_point() else args
    elif is_mixed and (func in _BLENDS or (func in _CONTRACTIONS and not torch.is_autocast_enabled(device))):
        args = _cast(args, torch.float32)
    return func(*args, **kwargs)


def _widened(x: Any) -> Any:
    if not isinstance(x, Tensor) or not hasattr(x, MASTER):
        return x
    master = getattr(x, MASTER)
    if isinstance(master, tuple):
        parts = [part.float() for part in master]
        master = _CORRECTED[master[0].dtype].decode(parts[0], parts[1]) if len(parts) > 1 else parts[0]
    return x.float() + (master - x.detach())


def _picks_rows(index: Any) -> bool:
    return any(isinstance(each, (Tensor, list)) for each in (index if isinstance(index, tuple) else (index,)))


def _cast(args: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    return [x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() and x.dtype != dtype else x for x in args]
