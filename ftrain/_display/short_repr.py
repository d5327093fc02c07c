"""Short reprs of any value. Nothing here raises, runs a collective or adds to a trace."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from .._base import internals
from .._base.modes import is_tracing
from .tables import Table, number

MOST = 6
"""The most items of a container that are shown."""


def short_repr(value: Any, *, depth: int = 3) -> str:
    """Like `repr`, with small tensors as their numbers, functions as their names, and no more than a line or two.

    Examples:
        >>> short_repr({"accuracy": torch.tensor(0.98768), "logits": torch.ones(8, 10), "ids": list(range(100))})
        "{'accuracy': 0.9877, 'logits': <float32 8x10>, 'ids': [0, 1, 2, 3, 4, 5, ... 94 more]}"
    """
    try:
        return clipped(_short_repr(value, depth), 240)
    except Exception:  # a user's object may raise anything
        return f"<{type(value).__name__}>"


def _short_repr(value: Any, depth: int) -> str:
    if isinstance(value, Tensor):
        return _tensor(value)
    if value is ...:
        return "..."
    if isinstance(value, functools.partial):
        return f"partial({short_repr(value.func)})"
    if inspect.isroutine(value):
        return str(value.__name__)
    if isinstance(value, nn.Module):
        return f"<{type(value).__name__}>"
    if not isinstance(value, Mapping | list | tuple | set | frozenset) or not value:
        return " ".join(line.strip() for line in repr(value).splitlines())
    inner = functools.partial(short_repr, depth=depth - 1)
    if isinstance(value, Mapping):
        items = (f"{inner(key)}: {inner(item)}" for key, item in value.items())
    else:
        items = (inner(item) for item in value)
    text = some(items, len(value)) if depth > 0 else "..."
    if isinstance(value, tuple):
        return f"({text}{',' * (len(value) == 1)})"
    return f"[{text}]" if isinstance(value, list) else f"{{{text}}}"


def _tensor(tensor: Tensor) -> str:
    if tensor.numel() <= 8 and (values := read(tensor)) is not None:
        return _numbers(values)
    return f"<{'traced ' * _is_traced(tensor)}{dtype_name(tensor.dtype)} {shape_name(tensor.shape)}>"


def _numbers(values: Any) -> str:
    if isinstance(values, list):
        return f"[{', '.join(map(_numbers, values))}]"
    return number(values).replace(",", "") if isinstance(values, float) else str(values)


def read(tensor: Any) -> Any:
    """`tensor.tolist()`, which syncs with the device. None for a non-tensor, or if the values can't be read now."""
    if not isinstance(tensor, Tensor) or _is_traced(tensor):
        return None
    with internals.outside_transforms():
        tensor = torch.func.debug_unwrap(tensor)
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta or tensor.layout != torch.strided:
            return None
        return None if tensor.is_cuda and torch.cuda.is_current_stream_capturing() else tensor.tolist()


def _is_traced(tensor: Tensor) -> bool:
    return is_tracing() or bool(internals.vmaps_over(tensor))


def some(items: Iterable[str], count: int, most: int = MOST, separator: str = ", ") -> str:
    """Join the first `most` of `count` items, and say how many more there are."""
    return separator.join([*islice(items, most), *[f"... {count - most:,} more"] * (count > most)])


def clipped(text: str, most: int) -> str:
    """Shorten `text` to `most` characters by cutting out its middle."""
    return text if len(text) <= most else f"{text[: most * 2 // 3 - 3]}...{text[-(most // 3) :]}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def shape_name(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def or_apology(value: object, describe: Callable[[], Sequence[Table]]) -> Sequence[Table]:
    """Call `describe`, or return a placeholder if it raises: a failing repr must not hide the error being debugged."""
    try:
        return describe()
    except Exception as error:
        return [Table(f"{type(value).__name__} that can't be shown: {short_repr(error)}")]
