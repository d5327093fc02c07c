"""Lets a model that was written for float32 weights under autocast run on half-precision weights."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import tree
from .._tensors import HALF_DTYPES, address, map_tensors
from .guard import edits_first_argument

_TABLE_POSITIONS = {"embedding": 1, "embedding_bag": 1, "index_select": 0, "__getitem__": 0}


class Widening(TorchFunctionMode):
    """Runs two kinds of call in float32.

    - A look-up in a table. A much-used row's gradient would be summed in half precision, and stall: at 256 in bf16.
    - A call that fails on a mix of half and float32 operands, where autocast is off or doesn't know the function.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__()
        self.weights = weights

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in _TABLE_POSITIONS and (dtype := self._half_table(func, name, args, kwargs)):
            return _call_in(torch.float32, func, args, kwargs).to(dtype)
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            dtypes = {t.dtype for t in tree.leaves((args, dict(kwargs))) if isinstance(t, Tensor)}
            is_mixed = torch.float32 in dtypes and not dtypes.isdisjoint(HALF_DTYPES)
            if not is_mixed or isinstance(error, torch.OutOfMemoryError) or kwargs.get("out") is not None:
                raise
            try:
                if edits_first_argument(name, kwargs):
                    return _call_in(args[0].dtype, func, args, kwargs)
                return _call_in(torch.float32, func, args, kwargs)
            except RuntimeError:
                raise error from None

    @cached_property
    def _addresses(self) -> set[int]:
        return {address(weight) for weight in self.weights if weight.dtype in HALF_DTYPES}

    def _half_table(self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.dtype | None:
        position = 0 if func is torch.embedding else _TABLE_POSITIONS[name]
        table = args[position] if len(args) > position else kwargs.get("weight", kwargs.get("input"))
        if not isinstance(table, Tensor) or table.dtype not in HALF_DTYPES or not table.requires_grad:
            return None
        if name == "__getitem__":
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if not any(isinstance(index, Tensor | np.ndarray | list) for index in indices):
                return None
        is_table = address(table) in self._addresses or func is torch.nn.functional.embedding
        return table.dtype if is_table and not kwargs.get("sparse") else None


def _call_in(dtype: torch.dtype, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.dtype in (*HALF_DTYPES, torch.float32) else tensor

    args, kwargs = map_tensors(cast, (tuple(args), dict(kwargs)))
    return func(*args, **kwargs)
