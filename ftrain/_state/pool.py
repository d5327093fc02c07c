"""A caching allocator for the CPU buffers of states that are no longer referenced.

A pure update writes to new buffers, and page faults on fresh memory cost several times as much as the update.
Accelerators already have caching allocators.
"""

import weakref
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MIN_POOLED_BYTES = 1 << 17
"""Buffers smaller than this are not pooled, since malloc reuses them well."""
_ALIGNMENT = 64


class Pool:
    """The free buffers of one group of leaves, by size. They are released when the pool is."""

    def __init__(self) -> None:
        self._spare: dict[int, list[Any]] = defaultdict(list)

    def empty(self, shape: tuple[int, int], dtype: torch.dtype, device: torch.device, keep: int) -> Tensor:
        """Like `torch.empty`, but reuses memory.

        When the tensor's last view is freed, its memory returns to the pool, unless the pool already holds `keep` free
        buffers of that size.
        """
        size = shape[0] * shape[1] * dtype.itemsize
        if device.type != "cpu" or size < _MIN_POOLED_BYTES:
            return torch.empty(shape, dtype=dtype, device=device)
        try:
            memory = self._spare[size].pop()
        except IndexError:
            memory = _allocate(size)
        lease = memory[:]  # the tensor's storage holds the only reference
        weakref.finalize(lease, _return_to_pool, weakref.ref(self), memory, keep).atexit = False
        return torch.from_numpy(lease).view(dtype).view(shape)


def _allocate(size: int) -> Any:
    """Allocate `size` aligned bytes with NumPy.

    Unlike torch, NumPy asks Linux for huge pages, which fault in and stream faster. Its alignment is weaker, so the
    start is aligned here.
    """
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size]


def _return_to_pool(pool_ref: "weakref.ref[Pool]", memory: Any, keep: int) -> None:
    if (pool := pool_ref()) is not None and len(spare := pool._spare[memory.nbytes]) < keep:
        spare.append(memory)
