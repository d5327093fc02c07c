"""Keeps the modules' buffers the same on every rank."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from .._base.tensors import as_bytes, to_device_async
from .process_groups import ProcessGroups


def sync_buffers(
    process_groups: ProcessGroups, old: Mapping[str, Tensor], new: dict[str, Tensor], scalar_device: torch.device
) -> dict[str, Tensor]:
    """Give every rank each buffer's value from the lowest rank that changed it, in one collective with no host sync.

    DDP broadcasts from rank 0. This differs for modules that rank 0 did not run, and in that a rank on which the buffer
    turned non-finite wins, so that all ranks skip the step.
    """
    paths = sorted(path for path, buffer in new.items() if buffer.layout == torch.strided and buffer.numel())
    if not paths or process_groups.size == 1:
        return new
    data = [to_device_async(as_bytes(new[path]), scalar_device) for path in paths]
    priorities = (
        torch.stack([to_device_async(_priority(old.get(path), new[path]), scalar_device) for path in paths])
        * process_groups.size
        + process_groups.rank
    )
    words = [pad(each, (0, 4 - len(each) % 4)).view(torch.int32) for each in data]
    joined = torch.cat([(priority << 32) + (each.long() & 0xFFFFFFFF) for priority, each in zip(priorities, words)])
    for axis in process_groups.data:  # each four bytes travel beneath their rank's priority, so the winner's are least
        dist.all_reduce(joined, dist.ReduceOp.MIN, group=axis)
    won = (each.view(torch.uint8)[: len(own)] for each, own in zip(joined.int().split(list(map(len, words))), data))
    return new | {
        path: to_device_async(winner_bytes.clone(), new[path].device).view(new[path].dtype).view(new[path].shape)
        for path, winner_bytes in zip(paths, won)
    }


def _priority(old: Tensor | None, new: Tensor) -> Tensor:
    """0 if the buffer changed and is non-finite, 1 if it changed and is finite, 2 if unchanged. The lowest wins."""
    if old is None or (old.shape, old.dtype) != (new.shape, new.dtype):
        return new.new_ones((), dtype=torch.int64)
    is_finite = new.isfinite().all() if new.itemsize > 1 else new.new_ones((), dtype=torch.bool)
    return torch.where((as_bytes(old) != as_bytes(new)).any(), is_finite.long(), 2)
