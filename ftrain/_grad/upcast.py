"""Lets a model that was written for float32 weights under autocast run on half-precision weights."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import tree
from .._base import internals
from .._base.containers import map_tensors, tensors_in
from .._base.graph import nodes_beneath
from .._base.tensors import HALF_DTYPES, address
from .cast_cache import CASTING, CastCache
from .compiled_upcast import FFTS
from .in_place import edits_first_argument
from .masters import ARITHMETIC, ON_LISTS, VIEWS, Masters
from .probabilities import CROSS_ENTROPY, SIGMOIDS, Probabilities

_EMBEDDINGS = ("embedding", "embedding_bag")
_SAVING_TABLE = ("gather", "take", "take_along_dim")
"""These keep the table for the backward pass, so a checkpoint's recomputation must treat it as the first pass did."""
_LOOK_UPS = {*_EMBEDDINGS, *_SAVING_TABLE, "index_select", "repeat_interleave", "__getitem__"}
_PENALTIES = {"square", "pow", "__pow__", "abs", "__abs__", "exp", "sum", "mean", "var", "std", "norm", "complex"}
_PENALTIES |= {"linalg_norm", "linalg_vector_norm", "linalg_matrix_norm", "view_as_complex", "trace"}
"""Autocast leaves these to the weight's dtype, and fp16 is too narrow for a sum of squares, or for complex kernels."""
_IN_FLOAT32 = {"matrix_exp", "linalg_matrix_exp", "polar", "stft", *(f"fft_{name}" for name in FFTS)}
"""In half precision the first two give NaN. On CUDA the others give complex32, which few kernels take."""
_FLOATS = (*HALF_DTYPES, torch.float32, torch.float64)
_SHALLOW = 16
"""A tensor whose whole graph has no more nodes is taken for a table made from weights, as by `cat` or `normalize`."""

UPCAST_NAMES = frozenset({*_LOOK_UPS, *_PENALTIES, *_IN_FLOAT32, *ON_LISTS, "mul", "__mul__", "group_norm"})
UPCAST_NAMES |= {*SIGMOIDS, CROSS_ENTROPY, *CASTING - {"linear"}}
"""The functions that `Upcast.call` must see. Any other needs only `Upcast.retry`, if it fails."""
ON_WEIGHTS = ARITHMETIC | VIEWS
"""Those that it must see if an argument is among `Masters.ids`."""
_ON_MASTERS = ARITHMETIC | ON_LISTS | _PENALTIES | _IN_FLOAT32


class Upcast:
    """Runs five kinds of call in a wider dtype. The guard applies it.

    - A look-up in a table. A much-used row's gradient would be summed in half precision, and stall: at 256 in bf16.
    - A power or a sum of a weight itself, as in a penalty, which would overflow.
    - Other arithmetic on a weight. Like all of these, it sees the master's value.
    - A Fourier transform, `polar` or `BCELoss`, which the CPU's autocast widens and CUDA's doesn't.
    - A call that fails on a mix of floating dtypes, where autocast is off or doesn't know the function, or that has no
      half-precision form, like `slogdet` and `numpy`.
    """

    def __init__(self, weights: Sequence[Tensor], masters: Masters) -> None:
        self.weights, self.masters, self.casts = weights, masters, CastCache(weights)

    def call(self, func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        masters = self.masters
        if name in _LOOK_UPS and (dtype := self._half_table(func, name, args, kwargs)):
            rows = _call_in(torch.float32, func, args, {**kwargs, **_dense(kwargs)}).to(dtype)
            if name not in _EMBEDDINGS and args:
                masters.follow(rows, args[0], lambda master: func(master, *args[1:], **kwargs))
            return rows
        if name in ("to", "type_as") and len(args) > 1 and id(args[1]) in masters.ids:  # `anchor.to(weight)`
            args = [args[0], args[1].new_empty(0, dtype=torch.float32), *args[2:]]
        if name in VIEWS and args and id(args[0]) in masters.ids:
            return masters.call_view(func, args, kwargs)
        may_have_weights = kwargs or name in ON_LISTS or not masters.ids.isdisjoint(map(id, args))
        if may_have_weights and name in _ON_MASTERS and kwargs.get("out") is None:
            args, kwargs = masters.substitute(name, args), {key: masters.widened(v) for key, v in kwargs.items()}
        if name in _IN_FLOAT32 and any(t.dtype in HALF_DTYPES for t in tensors_in((args, dict(kwargs)))):
            return _call_in(torch.float32, func, args, kwargs)
        if name in SIGMOIDS and args and not kwargs:
            return self._probabilities.note(args[0], func(*args))
        if name == CROSS_ENTROPY:
            func = partial(self._probabilities.cross_entropy, func)
        if (name in _PENALTIES or name in ("mul", "__mul__")) and self._is_on_weights(name, args, kwargs):
            return _call_in(torch.float32, func, args, kwargs)
        if name == "group_norm" and internals.transform_level() > 1 and args[0].is_cpu and args[0].dtype in HALF_DTYPES:
            return _call_in(torch.float32, func, args, kwargs).to(args[0].dtype)  # vmap's backward can't mix dtypes
        try:
            return func(*map(self.casts.cast, args) if name in CASTING else args, **kwargs)
        except (RuntimeError, TypeError) as error:
            return self.retry(error, func, name, args, kwargs)

    def retry(
        self, error: Exception, func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Repeat a call that raised `error` with its floating tensors in one wider dtype, or raise `error` again."""
        dtypes = {t.dtype for t in tree.leaves((args, dict(kwargs))) if isinstance(t, Tensor)} & set(_FLOATS)
        widest = torch.float64 if torch.float64 in dtypes else torch.float32
        may_help = len(dtypes) > 1 or (dtypes - {widest} and re.search("half|bfloat16", str(error), re.IGNORECASE))
        try:
            if may_help and not isinstance(error, torch.OutOfMemoryError) and kwargs.get("out") is None:
                dtype = args[0].dtype if edits_first_argument(name, kwargs) else widest
                with suppress(RuntimeError, TypeError):
                    return _call_in(dtype, func, self.masters.substitute(name, args), kwargs)
            raise error
        finally:
            del error  # its traceback holds this frame

    @cached_property
    def _probabilities(self) -> Probabilities:
        return Probabilities()

    @cached_property
    def _addresses(self) -> set[int]:
        return {address(weight) for weight in self.weights if weight.dtype in HALF_DTYPES}

    def _is_on_weights(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        operands = args[: 1 if name in _PENALTIES else 2]
        if not operands or kwargs.get("dtype") or kwargs.get("out") is not None:
            return False
        for operand in operands:
            if not isinstance(operand, Tensor) or operand.dtype not in HALF_DTYPES or not operand.requires_grad:
                return False
            if internals.is_computed(operand):  # the usual case, for which the addresses aren't needed
                return False
        return self._addresses.issuperset(map(address, operands))

    def _half_table(self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.dtype | None:
        position = int(name in _EMBEDDINGS and func is not torch.embedding)
        table = args[position] if len(args) > position else kwargs.get("weight", kwargs.get("input"))
        if not isinstance(table, Tensor) or table.dtype not in HALF_DTYPES or not table.requires_grad:
            return None
        if name == "__getitem__":
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if not any(isinstance(index, Tensor | np.ndarray | list) for index in indices):
                return None
        is_table = name in _EMBEDDINGS or (not internals.is_computed(table) and address(table) in self._addresses)
        return table.dtype if is_table or (name not in _SAVING_TABLE and _is_shallow(table)) else None


def _is_shallow(tensor: Tensor) -> bool:
    return len(nodes_beneath([tensor.grad_fn], most=_SHALLOW)) <= _SHALLOW


def _dense(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A sparse gradient would pass the cast uncoalesced, and be summed in half precision when it is made dense."""
    return {name: False for name in ("sparse", "sparse_grad") if name in kwargs}


def _call_in(dtype: torch.dtype, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.dtype in _FLOATS else tensor

    args, kwargs = map_tensors(cast, (tuple(args), dict(kwargs)))
    return func(*args, **kwargs)
