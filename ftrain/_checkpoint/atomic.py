"""Atomic, durable file replacement, and cleanup of the temporary files that killed writers left behind."""

import errno
import hashlib
import os
import platform
import re
import secrets
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_TEMPORARY = re.compile(r"\.ftrain-([0-9a-f]{8})-[0-9a-f]{16}\.tmp")
_ABANDONED_AFTER = 24 * 3600
"""Seconds after its last write that a temporary file counts as abandoned, where locks are missing or not shared."""


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that atomically replaces `path` unless the block raises. A symbolic link is followed."""
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file, and a checkpoint would replace it. Give another path.")
    _make_folder(path.parent)
    _sweep(path.parent)
    with _temporary(path.parent) as (temporary, file):
        with suppress(OSError):  # there is no old file, or the file system has no modes
            temporary.chmod(stat.S_IMODE(path.stat().st_mode))
        yield file
        file.flush()
        _sync(file.fileno())
        if sys.platform == "win32":  # where an open file can't be renamed
            file.close()
        temporary.replace(path)
    _sync_folder(path.parent)


@contextmanager
def _temporary(folder: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """Create a temporary file and keep it locked while open, which tells `_sweep` that its writer is alive."""
    while True:
        path = folder / f".ftrain-{_host()}-{secrets.token_hex(8)}.tmp"
        try:
            with path.open("xb") as file:
                if _lock(file) is not False and path.exists():  # else a sweep got in between open and lock
                    yield path, file
                    return
        finally:
            with suppress(OSError):
                path.unlink()


def _sweep(folder: Path) -> None:
    """Delete the folder's abandoned temporary files: this host's if unlocked, and others if also old."""
    for path in folder.glob(".ftrain-*.tmp"):
        if found := _TEMPORARY.fullmatch(path.name):
            with suppress(OSError):
                with path.open("r+b") as file:
                    is_free, is_old = _lock(file), time.time() - path.stat().st_mtime > _ABANDONED_AFTER
                    if is_free and found[1] == _host():
                        path.unlink()
                        continue
                if is_old and is_free is not False:
                    path.unlink()


def _lock(file: BinaryIO) -> bool | None:
    """Try to lock the file without blocking. Returns whether that succeeded, or None if locks are unsupported."""
    if sys.platform == "win32":
        return None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True


def _host() -> str:
    return hashlib.blake2b(platform.node().encode(errors="replace"), digest_size=4).hexdigest()


def _make_folder(folder: Path) -> None:
    missing = [ancestor for ancestor in (folder, *folder.parents) if not ancestor.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for ancestor in missing:
        _sync_folder(ancestor.parent)


def _sync_folder(folder: Path) -> None:
    with suppress(PermissionError):  # on Windows, and for a folder that can be written but not read
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # where fsync leaves the data in the drive's cache
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # the file system has no fsync
            raise
