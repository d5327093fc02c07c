"""The limits on a checkpoint's header, which bound the time and memory that any file can cost to open or refuse."""

from collections.abc import Iterable

LARGEST_HEADER = 100_000_000
"""In bytes. The safetensors library reads no larger one."""
MOST_ITEMS = 5_000_000
"""Of the header's JSON. A leaf under AdamW takes about 110."""
DEEPEST = 100
"""Containers within containers, in `extra` and in any other value that is saved."""
REMEDY = "Store long lists in `extra` as tensors."


def count_items(pieces: Iterable[bytes]) -> int:
    """At least the number of items in a JSON text and in any JSON that its strings hold, without parsing it."""
    return sum(piece.count(mark) for piece in pieces for mark in (b",", b"[", b"{"))


def excess(size: int, items: int) -> str | None:
    """Which limit a header breaks, in words that complete "its header has"."""
    if size > LARGEST_HEADER:
        return f"{size:,} bytes, and the limit is {LARGEST_HEADER:,}"
    return f"{items:,} items, and the limit is {MOST_ITEMS:,}" if items > MOST_ITEMS else None
