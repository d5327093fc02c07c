"""A tensor as its bytes in row-major order, a few megabytes at a time, and the checksums of those bytes."""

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

PIECE = 1 << 22
"""In bytes. A tensor on another device, or with other strides, passes through copies of at most this size."""
_AHEAD = 8
"""The pieces that may wait for their checksum, and so stay in memory."""
_WORTH_A_THREAD = 1 << 17
_IN_CACHE = 1 << 19
"""So many bytes are still in the cache when their checksum is taken."""


def pieces(tensor: Tensor, itemsize: int) -> Iterator[Tensor]:
    """Views that cover the tensor in row-major order. `itemsize` is that of a value in the file."""
    size = tensor.numel() * itemsize
    if size <= PIECE:
        yield from [tensor] if size else []
    elif rows := PIECE // (size // len(tensor)):
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from pieces(row, itemsize)


def is_bare(tensor: Tensor) -> bool:
    """Whether its memory is what a file holds."""
    return tensor.device == CPU and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def memory(tensor: Tensor) -> memoryview:
    """The bytes of a bare tensor, which they keep alive. `.numpy()` would forbid resizing the tensor for good."""
    assert is_bare(tensor)
    array = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    vars(array)["owner"] = tensor
    return memoryview(array).cast("B")


def chunks(tensor: Tensor) -> Iterator[memoryview]:
    for piece in pieces(tensor.detach(), tensor.element_size()):
        yield memory(piece if is_bare(piece) else piece.to(CPU).resolve_conj().resolve_neg().contiguous())


class Checksums:
    """CRC-32s by key, computed in other threads while this one reads or writes."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(2, "ftrain-checksum")
        self._sums: dict[str, int | Future[int]] = {}
        self._waiting: deque[Future[int]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown()

    def add(self, key: str, chunk: memoryview) -> None:
        """The chunk must not change until its key's checksum has been asked for."""
        before = self._sums.get(key, 0)
        if len(chunk) >= _WORTH_A_THREAD or isinstance(before, Future):
            with suppress(RuntimeError):  # no thread starts while Python exits, when an `atexit` function may save
                self._sums[key] = future = self._pool.submit(_continued, before, chunk)
                self._waiting.append(future)
        if self._sums.get(key, 0) is before:
            self._sums[key] = _continued(before, chunk)
        if len(self._waiting) > _AHEAD:
            self._waiting.popleft().result()

    def __getitem__(self, key: str) -> str:
        return f"{_value(self._sums.get(key, 0)):08x}"


def checksum(tensors: Iterable[Tensor]) -> str:
    """Of the tensors' bytes, one after the other."""
    value = 0
    for tensor in tensors:
        for chunk in chunks(tensor):
            value = zlib.crc32(chunk, value)
    return f"{value:08x}"


def filled(descriptor: int, targets: Sequence[tuple[int, memoryview]]) -> list[str | None]:
    """Fill each target from its place in a file. Gives their checksums, and None where the file ends too soon."""

    def fill(job: tuple[int, memoryview]) -> str | None:
        (start, target), done, value = job, 0, 0
        while done < len(target):
            if not (count := os.preadv(descriptor, [target[done : done + _IN_CACHE]], start + done)):
                return None
            value, done = zlib.crc32(target[done : done + count], value), done + count
        return f"{value:08x}"

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "ftrain-read") as pool:
        return list(pool.map(fill, targets))


def _continued(before: int | Future[int], chunk: memoryview) -> int:
    return zlib.crc32(chunk, _value(before))


def _value(crc: int | Future[int]) -> int:
    return crc.result() if isinstance(crc, Future) else crc
