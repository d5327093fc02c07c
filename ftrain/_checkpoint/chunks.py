"""Streams a tensor's bytes in row-major order, in chunks of a few megabytes, and computes their checksums."""

import ctypes
import os
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Self

from torch import Tensor

from .._base.tensors import CPU

CHUNK_BYTES = 1 << 22
"""The chunk size in bytes. A tensor that isn't contiguous on the CPU is staged through copies of at most this size."""
_AHEAD = 8
"""How many chunks may be queued for a checksum, and so stay in memory."""
_WORTH_A_THREAD = 1 << 17
_IN_CACHE = 1 << 19
"""Bytes per read: few enough to be still in the CPU's cache when their checksum is computed."""


def split(tensor: Tensor, itemsize: int) -> Iterator[Tensor]:
    """Split a tensor into views of at most `CHUNK_BYTES`, in row-major order. `itemsize` is the stored dtype's."""
    size = tensor.numel() * itemsize
    if size <= CHUNK_BYTES:
        yield from [tensor] if size else []
    elif rows := CHUNK_BYTES // (size // len(tensor)):
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from split(row, itemsize)


def is_bare(tensor: Tensor) -> bool:
    """Whether the tensor's memory has the file's layout: contiguous, on the CPU, and no lazy conjugate or negation."""
    return tensor.device == CPU and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def memory(tensor: Tensor) -> memoryview:
    """A memoryview of an `is_bare` tensor, which keeps it alive. `.numpy()` would make it permanently unresizable."""
    assert is_bare(tensor)
    array = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    vars(array)["owner"] = tensor
    return memoryview(array).cast("B")


def chunks(tensor: Tensor) -> Iterator[memoryview]:
    for chunk in split(tensor.detach(), tensor.element_size()):
        yield memory(chunk if is_bare(chunk) else chunk.to(CPU).resolve_conj().resolve_neg().contiguous())


class Checksums:
    """Running CRC-32s by key, computed in worker threads while the caller reads or writes."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(2, "ftrain-checksum")
        self._sums: dict[str, int | Future[int]] = {}
        self._waiting: deque[Future[int]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown()

    def add(self, key: str, chunk: memoryview) -> None:
        """Extend the checksum of `key` with `chunk`, which must not change until that checksum has been read."""
        before = self._sums.get(key, 0)
        if len(chunk) >= _WORTH_A_THREAD or isinstance(before, Future):
            with suppress(RuntimeError):  # a save from `atexit` can't start threads
                self._sums[key] = future = self._pool.submit(_extend_crc, before, chunk)
                self._waiting.append(future)
        if self._sums.get(key, 0) is before:
            self._sums[key] = _extend_crc(before, chunk)
        if len(self._waiting) > _AHEAD:
            self._waiting.popleft().result()

    def __getitem__(self, key: str) -> str:
        return f"{_resolve_crc(self._sums.get(key, 0)):08x}"


def checksum(tensors: Iterable[Tensor]) -> str:
    """The CRC-32 of the tensors' concatenated bytes."""
    value = 0
    for tensor in tensors:
        for chunk in chunks(tensor):
            value = zlib.crc32(chunk, value)
    return f"{value:08x}"


def read_in_parallel(descriptor: int, targets: Sequence[tuple[int, memoryview]]) -> list[str | None]:
    """Read each `(offset, target)` from a file. Returns each CRC-32, or None if the file ends early."""

    def fill(job: tuple[int, memoryview]) -> str | None:
        (start, target), done, value = job, 0, 0
        while done < len(target):
            if not (count := os.preadv(descriptor, [target[done : done + _IN_CACHE]], start + done)):
                return None
            value, done = zlib.crc32(target[done : done + count], value), done + count
        return f"{value:08x}"

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "ftrain-read") as pool:
        return list(pool.map(fill, targets))


def _extend_crc(before: int | Future[int], chunk: memoryview) -> int:
    return zlib.crc32(chunk, _resolve_crc(before))


def _resolve_crc(crc: int | Future[int]) -> int:
    return crc.result() if isinstance(crc, Future) else crc
