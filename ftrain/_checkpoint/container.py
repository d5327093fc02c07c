"""The file format: safetensors, with a description and checksums in its metadata. It knows nothing of `TrainState`.

The safetensors library needs every tensor in memory at once, and allocates the tensors that it loads. This module
streams tensors one at a time, from and into the caller's memory.
"""

import json
import os
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from .._base.errors import listing
from .._base.tensors import CPU
from .chunks import Checksums, chunks, filled, is_bare, memory, split

FORMAT = 3
"""The newest. A file gets the oldest format that can hold it, so that older releases open it if they can."""
METADATA = "__metadata__"
_LARGEST_HEADER = 100_000_000
"""The largest header, in bytes, that the safetensors library reads."""

_CODES = {
    torch.bool: "BOOL",
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
}


class Source(NamedTuple):
    """A lazy tensor to write: `produce` is called only when the writer reaches it."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    produce: Callable[[], Tensor]


class Stored(NamedTuple):
    """A tensor's dtype, shape, checksum and byte offset in a file."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    crc32: str
    start: int


class DamagedError(ValueError):
    """The file is truncated or altered, or is not an ftrain checkpoint."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named_dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"The checkpoint holds the dtype {name!r}, which this version of torch lacks. Upgrade torch.")
    return dtype


def in_file_order(sources: Mapping[str, Source]) -> list[str]:
    """The order in which `write` asks for the tensors. With the widest dtypes first, every tensor is aligned."""
    return sorted(sources, key=lambda key: (-sources[key].dtype.itemsize, key))


def write(file: BinaryIO, description: Any, sources: Mapping[str, Source], version: int) -> None:
    """Stream the tensors to `file`, then write the header, which needs their checksums.

    Room for the header can be reserved up front, because its size depends only on keys, shapes and dtypes.
    """
    _check_byte_order()
    keys, text = in_file_order(sources), _json(description)
    if (size := len(_header(text, sources, dict.fromkeys(keys, "0" * 8), version))) > _LARGEST_HEADER:
        raise ValueError(
            f"The checkpoint's header would take {size:,} bytes, and safetensors allows {_LARGEST_HEADER:,}. Store "
            "long lists in `extra` as tensors."
        )
    file.seek(size)
    with Checksums() as sums:
        for key in keys:
            tensor = sources[key].produce()
            assert (tensor.dtype, tensor.shape) == sources[key][:2], key
            for chunk in chunks(tensor):
                sums.add(key, chunk)
                file.write(chunk)
            del tensor
        file.seek(0)
        file.write(_header(text, sources, {key: sums[key] for key in keys}, version))


class Reader:
    """Reads tensors from an open checkpoint. The header is validated at once, and the tensors by `verify`."""

    def __init__(self, path: Path, file: BinaryIO, sums: Checksums) -> None:
        self.path, self._file, self._sums = path, file, sums
        self._read: dict[str, str] = {}
        """The key of the tensor behind each checksum. A tensor may be read twice."""
        self._waiting: list[tuple[str, memoryview]] = []
        size = os.fstat(file.fileno()).st_size
        table, start = self._table(size)
        metadata = self._metadata(table.pop(METADATA, None))
        self.description: dict[str, Any] = json.loads(metadata["ftrain.description"])
        self.tensors: dict[str, Stored] = {}
        end, expected = 0, {}
        for key, (name, shape, crc32) in json.loads(metadata["ftrain.tensors"]).items():
            self.tensors[key] = Stored(named_dtype(name), tuple(shape), crc32, start + end)
            expected[key] = _entry(named_dtype(name), shape, end)
            end = expected[key]["data_offsets"][1]
        if altered := [key for key in expected | table if expected.get(key) != table.get(key)]:
            raise self._damaged(f"has been altered: its header misplaces or misdescribes {listing(altered)}")
        if start + end > size:
            lost = [key for key, entry in expected.items() if start + entry["data_offsets"][1] > size]
            raise self._damaged(f"is truncated: it has {size:,} of {start + end:,} bytes, and lacks {listing(lost)}")
        if start + end < size:
            raise self._damaged(f"has been altered: {size - start - end:,} bytes follow its last tensor")

    def read(self, key: str, target: Tensor) -> Tensor:
        """Read a tensor into `target`, which has its shape and any dtype, strides and device.

        Don't modify `target` before `verify`: another thread may still be computing its checksum.
        """
        stored, ticket = self.tensors[key], str(len(self._read))
        assert target.shape == stored.shape, key
        self._read[ticket] = key
        self._file.seek(stored.start)
        for view in split(target, stored.dtype.itemsize):
            is_direct = is_bare(view) and view.dtype == stored.dtype
            bare = view if is_direct else torch.empty(view.shape, dtype=stored.dtype, device=CPU)
            chunk = memory(bare)
            if self._file.readinto(chunk) != len(chunk):  # type: ignore[attr-defined]
                raise self._damaged(f"was truncated while {key!r} was being read")
            self._sums.add(ticket, chunk)
            if not is_direct:
                view.copy_(bare)
        return target

    def read_by_verify(self, key: str, target: Tensor) -> None:
        """Like `read`, but `target` is valid only after `verify`, which does the deferred reads in several threads."""
        stored = self.tensors[key]
        if hasattr(os, "preadv") and is_bare(target) and (target.dtype, target.shape) == stored[:2] and target.numel():
            self._waiting.append((key, memory(target)))
        else:
            self.read(key, target)

    def verify(self) -> None:
        """Finish the deferred reads, and check every tensor read so far against its checksum."""
        waiting, self._waiting = self._waiting, []
        found = filled(self._file.fileno(), [(self.tensors[key].start, target) for key, target in waiting])
        sums = [*zip((key for key, _ in waiting), found), *((key, self._sums[at]) for at, key in self._read.items())]
        if short := [key for key, crc32 in sums if crc32 is None]:
            raise self._damaged(f"was truncated while {short[0]!r} was being read")
        if altered := [key for key, crc32 in sums if crc32 != self.tensors[key].crc32]:
            raise self._damaged(f"has been altered: the checksum fails for {listing(altered)}")

    def _table(self, size: int) -> tuple[dict[str, Any], int]:
        """Parse the safetensors header. Returns it and the byte offset of the data."""
        opening = self._file.read(9)
        length = int.from_bytes(opening[:8], "little")
        if size < 9:
            raise self._damaged(f"is truncated: it has only {size} bytes")
        if opening[8:] != b"{" or not 0 < length <= _LARGEST_HEADER:
            if opening.startswith((b"PK\3\4", b"\x80\2", b"\x80\4", b"\x80\5")):
                raise DamagedError(
                    f"{self.path} comes from torch.save or pickle, not from ftrain.save. Read it with torch.load."
                )
            raise self._damaged("is not a checkpoint of ftrain's, or its first bytes have been altered")
        if 8 + length > size:
            raise self._damaged(f"is truncated: it has {size:,} bytes, and its header alone takes {8 + length:,}")
        try:
            return json.loads(b"{" + self._file.read(length - 1)), 8 + length
        except ValueError:
            raise self._damaged("has been altered: its header is not JSON") from None

    def _metadata(self, metadata: Any) -> dict[str, str]:
        if not isinstance(metadata, dict) or not any(key.startswith("ftrain.") for key in metadata):
            raise DamagedError(
                f"{self.path} is a safetensors file, but not a checkpoint of ftrain's. Load its weights into the "
                "model, with safetensors.torch.load_file, before step.init."
            )
        version = str(metadata.get("ftrain.format"))
        if version.isdecimal() and int(version) > FORMAT:
            raise ValueError(
                f"{self.path} has format {version}, from a newer ftrain. This one reads up to format {FORMAT}: "
                "upgrade it."
            )
        texts = (str(metadata.get(key)) for key in ("ftrain.description", "ftrain.tensors"))
        if version not in map(str, range(1, FORMAT + 1)) or metadata.get("ftrain.crc32") != _crc32(*texts):
            raise self._damaged("has been altered: the checksum of its description fails")
        return metadata

    def _damaged(self, cause: str) -> DamagedError:
        return DamagedError(f"{self.path} {cause}. Copy it again from its source, or use an earlier checkpoint.")


@contextmanager
def opened(path: Path) -> Iterator[Reader]:
    """Open a checkpoint, and verify the checksums of all that was read when the block ends.

    All reads use one file descriptor, so a concurrent save that replaces the file does no harm.
    """
    _check_byte_order()
    with path.open("rb") as file, Checksums() as sums:
        reader = Reader(path, file, sums)
        yield reader
        reader.verify()


def _header(description: str, sources: Mapping[str, Source], sums: Mapping[str, str], version: int) -> bytes:
    """Serialize the header. `sums` holds each tensor's checksum, in file order."""
    tensors = _json({key: [dtype_name(sources[key].dtype), sources[key].shape, crc] for key, crc in sums.items()})
    metadata = {
        "format": "pt",
        "ftrain.format": str(version),
        "ftrain.description": description,
        "ftrain.tensors": tensors,
        "ftrain.crc32": _crc32(description, tensors),
    }
    table: dict[str, Any] = {METADATA: metadata}
    end = 0
    for key in sums:
        table[key] = _entry(sources[key].dtype, sources[key].shape, end)
        end = table[key]["data_offsets"][1]
    text = _json(table).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _entry(dtype: torch.dtype, shape: tuple[int, ...], start: int) -> dict[str, Any]:
    """A tensor's entry in the safetensors header.

    A dtype that some safetensors readers lack is stored with an extra last axis: two reals if complex, else its bytes.
    """
    stored_dtype = dtype if dtype in _CODES else dtype.to_real() if dtype.is_complex else torch.uint8
    return {
        "dtype": _CODES[stored_dtype],
        "shape": [*shape] if stored_dtype == dtype else [*shape, dtype.itemsize // stored_dtype.itemsize],
        "data_offsets": [start, start + prod(shape) * dtype.itemsize],
    }


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def _crc32(description: str, tensors: str) -> str:
    return f"{zlib.crc32((description + tensors).encode(errors='replace')):08x}"


def _check_byte_order() -> None:
    if sys.byteorder != "little":
        raise NotImplementedError("Checkpoints are little-endian, and ftrain can't convert them on this machine.")
