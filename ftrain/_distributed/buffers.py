"""Keeps the modules' buffers the same on every rank."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from .._base.tensors import as_bytes, to_device_async
from .process_groups import ProcessGroups


def agreed(
    process_groups: ProcessGroups, old: Mapping[str, Tensor], new: dict[str, Tensor], scalar_device: torch.device
) -> dict[str, Tensor]:
    """Each buffer as the first rank that changed it has it. No value is read on the host.

    That is DDP's rule, but for modules that the first rank did not run. A rank on which a buffer turned non-finite goes
    first, so that all skip the step.
    """
    paths = sorted(path for path, buffer in new.items() if buffer.layout == torch.strided and buffer.numel())
    if not paths or process_groups.size == 1:
        return new
    data = [to_device_async(as_bytes(new[path]), scalar_device) for path in paths]
    claims = (
        torch.stack([to_device_async(_claim(old.get(path), new[path]), scalar_device) for path in paths])
        * process_groups.size
        + process_groups.rank
    )
    winners = claims.clone()
    for axis in process_groups.data:
        dist.all_reduce(winners, dist.ReduceOp.MIN, group=axis)
    joined = process_groups.sum(torch.cat([own * wins for own, wins in zip(data, claims == winners)]))
    return new | {
        path: to_device_async(own.clone(), new[path].device).view(new[path].dtype).view(new[path].shape)
        for path, own in zip(paths, joined.split(list(map(len, data))))
    }


def _claim(old: Tensor | None, new: Tensor) -> Tensor:
    """0 if it has changed and isn't finite, 1 if it has only changed, and 2 if not."""
    if old is None or (old.shape, old.dtype) != (new.shape, new.dtype):
        return new.new_ones((), dtype=torch.int64)
    is_finite = new.isfinite().all() if new.itemsize > 1 else new.new_ones((), dtype=torch.bool)
    return torch.where((as_bytes(old) != as_bytes(new)).any(), is_finite.long(), 2)
