"""Recycles the CPU memory of states that nobody holds any more.

A pure update writes to new buffers, and fresh pages cost several times the update itself in faults. Accelerators'
allocators recycle by themselves.
"""

import weakref
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

_SMALLEST = 1 << 17
"""In bytes. Below this, malloc recycles well."""
_ALIGNMENT = 64


class Pool:
    """The spare buffers of one group of leaves. They are freed with it."""

    def __init__(self) -> None:
        self._spare: dict[int, list[Any]] = defaultdict(list)

    def empty(self, shape: tuple[int, int], dtype: torch.dtype, device: torch.device, keep: int) -> Tensor:
        """`torch.empty`. When its last view dies the memory comes back, unless `keep` such buffers are spare."""
        size = shape[0] * shape[1] * dtype.itemsize
        if device.type != "cpu" or size < _SMALLEST:
            return torch.empty(shape, dtype=dtype, device=device)
        try:
            memory = self._spare[size].pop()
        except IndexError:
            memory = _allocate(size)
        lease = memory[:]  # the tensor's storage holds the only reference
        weakref.finalize(lease, _take_back, weakref.ref(self), memory, keep).atexit = False
        return torch.from_numpy(lease).view(dtype).view(shape)


def _allocate(size: int) -> Any:
    """Unlike torch, NumPy asks Linux for huge pages, which fault in and stream faster. It aligns less, though."""
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size]


def _take_back(pool_ref: "weakref.ref[Pool]", memory: Any, keep: int) -> None:
    if (pool := pool_ref()) is not None and len(spare := pool._spare[memory.nbytes]) < keep:
        spare.append(memory)
