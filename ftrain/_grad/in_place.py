"""Tells by its name which arguments a torch function writes to."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_ASSIGNMENTS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}
RESHAPES = {"squeeze_", "unsqueeze_", "t_", "transpose_"}
_KEEP_VALUES = {"requires_grad_", "detach_", "share_memory_", *RESHAPES}


def edits_first_argument(name: str, kwargs: Mapping[str, Any]) -> bool:
    name = name.partition(".")[0]  # an overload, such as "mul_.Tensor"
    is_method = name[-1:] == "_" and name[-2:] != "__" and name not in _KEEP_VALUES
    return is_method or name in _ASSIGNMENTS or bool(kwargs.get("inplace"))


_STATISTICS = ("running_mean", "running_var")
_FAKE_QUANTIZATION = ("running_min", "running_max", "scale", "zero_point")
HIDDEN_WRITES = {
    **dict.fromkeys(("batch_norm", "native_batch_norm", "cudnn_batch_norm", "_native_batch_norm_legit"), _STATISTICS),
    "instance_norm": _STATISTICS,
    "batch_norm_update_stats": _STATISTICS,
    "fused_moving_avg_obs_fake_quant": _FAKE_QUANTIZATION,
}
"""The functions that write to some arguments though their names don't say so, each with those arguments' names."""


def hidden_writes(func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that a call of one of `HIDDEN_WRITES` writes to."""
    written = HIDDEN_WRITES[name]
    is_functional = getattr(func, "__module__", "") == "torch.nn.functional"
    start = 1 if is_functional or name == "batch_norm_update_stats" else 3
    flag = "use_input_stats" if name == "instance_norm" else "training"
    if written is _STATISTICS and not (args[5] if len(args) > 5 else kwargs.get(flag, True)):
        return []
    return [*args[start : start + len(written)], *map(kwargs.get, written)]
