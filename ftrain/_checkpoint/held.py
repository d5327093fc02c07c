"""Keeps the file that `latest()` gave open, so that it can be loaded after another process's `keep=` has deleted it."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

_MOST_FOLDERS = 8
_held: dict[Path, tuple[Path, int]] = {}
"""By folder, a checkpoint's path and a file descriptor."""
_lock = threading.RLock()


def hold(path: Path) -> None:
    """Until another file of its folder is held. On Windows, where an open file can't be deleted, this does nothing."""
    if os.name == "posix":
        with _lock:
            let_go(path.parent)
            _held[path.parent] = path, os.open(path, os.O_RDONLY)
            if len(_held) > _MOST_FOLDERS:
                let_go(next(iter(_held)))


def let_go(folder: Path, only: Path | None = None) -> None:
    with _lock:
        if folder in _held and only in (None, _held[folder][0]):
            os.close(_held.pop(folder)[1])


@contextmanager
def open_held(path: Path) -> Iterator[BinaryIO]:
    """Open `path`, or if a later checkpoint has taken its place, the file that is held for it."""
    try:
        file = path.open("rb")
    except FileNotFoundError:
        with _lock:  # a descriptor has one position for all its readers
            held, descriptor = _held.get(path.parent, (None, -1))
            if held != path or not any(other.name > path.name for other in path.parent.glob("step-*.safetensors")):
                raise
            with open(descriptor, "rb", closefd=False) as file:
                yield file
    else:
        with file:
            yield file
