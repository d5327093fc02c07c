"""Half-precision matrix products for a CPU that has no units for them, where torch's own are some 30 times slower.

A GPU's matrix units take half operands, multiply and sum in float32, and round the result. This does the same with the
CPU's float32 kernels. It acts below autograd, so the graph, the saved tensors and every rounding, overflow and
underflow of the forward and backward passes are those of half precision.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base import internals
from .._base.tensors import HALF_DTYPES

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "convolution", "convolution_backward"}
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_EMULATED = _PRODUCTS | {_ATTENTION, f"{_ATTENTION}_backward", "mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"}
_UNITS = {
    torch.float16: ("amx_fp16", "avx512_fp16"),
    torch.bfloat16: ("amx_bf16", "avx512_bf16", "bf16", "sve_bf16"),
}


@functools.cache
def has_matrix_units(dtype: torch.dtype) -> bool:
    features = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return any(features.get(feature) for feature in _UNITS[dtype]) and torch.backends.mkldnn.is_available()


class Emulation(internals.DispatchMode):
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.__name__.partition(".")[0]
        if name in _EMULATED and any(issubclass(kind, internals.Wrapper) for kind in types):
            return NotImplemented  # a sharded weight fetches its values, and calls again
        if name not in _EMULATED or types or not (dtype := _half_dtype(name, args)):
            return func(*args, **kwargs)
        options = {key: _wide(value) for key, value in kwargs.items() if key != "out"}
        result = func.overloadpacket.default(*map(_wide, args), **options)
        if "out" in kwargs:  # compiled code brings its own buffers
            return kwargs["out"].resize_(result.shape).copy_(result)
        if isinstance(result, Tensor):
            return result.to(dtype)
        if name == _ATTENTION:  # its second result, the log of the softmax's sum, is float32 in any case
            return result[0].to(dtype), result[1]
        return tuple(t.to(dtype) if t is not None and t.dtype == torch.float32 else t for t in result)


def _half_dtype(name: str, args: Sequence[Any]) -> torch.dtype | None:
    """None for what the stock kernel should take, or refuse: other devices, sparse operands, mixed dtypes."""
    first = args[0]
    if first.dtype not in HALF_DTYPES or not first.is_cpu:
        return None
    for arg in args:
        if isinstance(arg, torch.dtype):
            return None
        if isinstance(arg, Tensor) and (arg.layout != torch.strided or arg.is_nested):
            return None
        if isinstance(arg, Tensor) and name in _PRODUCTS and arg.dtype != first.dtype:
            return None
    return first.dtype


def _wide(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALF_DTYPES else value
