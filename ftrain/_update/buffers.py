"""The modules' buffers in an atomic skip: a buffer that turns non-finite causes one, and a skip keeps the old ones."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._base import internals
from .._base.tensors import is_readable, real, to_device_async


def stayed_finite(old: Mapping[str, Tensor], new: Mapping[str, Tensor], scalar_device: torch.device) -> list[Tensor]:
    """Flags that are all true unless a value turned non-finite.

    An attention mask may gain -inf: anywhere in a buffer that is new or resized, and in place of a zero in a matrix.
    """
    if new is old or not new:
        return []
    alike: dict[Any, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for path, after in new.items():
        if (after.is_floating_point() or after.is_complex()) and after.layout == torch.strided and after.itemsize > 1:
            fits = _fits(old.get(path), after)
            before, may_be_mask = old[path] if fits else torch.zeros_like(after), not fits or after.ndim > 1
            alike[after.dtype, after.device, may_be_mask and after.ndim > 0].append((real(before), real(after)))
    flags = []
    for (_, _, may_be_mask), pairs in alike.items():
        before, after = (internals.concatenate(side) for side in zip(*pairs))
        is_fine = after.isfinite() | (after == before) | before.isnan()
        if may_be_mask:
            is_fine = is_fine | (after.isneginf() & (before == 0))
        flags.append(to_device_async(is_fine.all(), scalar_device))
    return flags


def choose_buffers(applied: Tensor, old: dict[str, Tensor], new: dict[str, Tensor]) -> dict[str, Tensor]:
    """`new` if the update applied, and `old` if not."""
    if new is old or not (new or old):
        return old
    if (
        not is_readable(applied)
        and old.keys() == new.keys()
        and all(_fits(old[path], after) for path, after in new.items())
    ):
        return {
            path: torch.where(to_device_async(applied, after.device), after, old[path]) for path, after in new.items()
        }
    # If a buffer appeared or changed its shape, only the host can choose, so on a GPU this waits.
    return {path: buffer.clone() for path, buffer in new.items()} if applied else old


def _fits(before: Tensor | None, after: Tensor) -> bool:
    if before is None or after.layout != torch.strided:
        return False
    return (before.shape, before.dtype, before.device) == (after.shape, after.dtype, after.device)
