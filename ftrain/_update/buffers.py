"""The modules' buffers in an atomic skip: a buffer that turns non-finite causes one, and a skip keeps the old ones."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from .._base import internals
from .._base.errors import listing
from .._base.modes import is_tracing
from .._base.tensors import is_readable, real, to_device_async
from .._modules.mutable_value import Buffers, join_tensors, split_tensors


def stayed_finite(old: Buffers, new: Buffers, scalar_device: torch.device) -> list[Tensor]:
    """Flags that are all true unless a value turned non-finite.

    An attention mask may gain -inf: anywhere in a buffer that is new or resized, and in place of a zero in a matrix.
    """
    if new is old or not new:
        return []
    old, new = split_tensors(old)[0], split_tensors(new)[0]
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


def choose_buffers(applied: Tensor, old: Buffers, new: Buffers) -> Buffers:
    """`new` if the update applied, and `old` if not."""
    if new is old or not (new or old):
        return old
    if not is_readable(applied):
        (before, old_skeletons), (after, skeletons) = split_tensors(old), split_tensors(new)
        misfits = [path for path in before.keys() | after.keys() if not _fits(before.get(path), after.get(path))]
        misfits = [path for path, skeleton in skeletons.items() if old_skeletons.get(path) != skeleton] or misfits
        if not misfits:
            chosen = {p: torch.where(to_device_async(applied, t.device), t, before[p]) for p, t in after.items()}
            return join_tensors(chosen, skeletons)
        if is_tracing() or internals.vmaps_over(applied):
            raise RuntimeError(
                f"The forward pass changed the shape, dtype or Python values of {listing(sorted(misfits))}. "
                "With jit=True or under vmap, a skip can restore only tensors that keep their shapes and dtypes. Keep "
                "such tensors there from the start, or take an eager step."
            )
    # If a buffer appeared or changed its shape, only the host can choose, so on a GPU this waits.
    return {path: buffer.clone() for path, buffer in new.items()} if applied else old


def _fits(before: Tensor | None, after: Tensor | None) -> bool:
    if before is None or after is None or after.layout != torch.strided:
        return False
    return (before.shape, before.dtype, before.device) == (after.shape, after.dtype, after.device)
