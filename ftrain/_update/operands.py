"""The flat buffers that the second pass reads and writes, whichever kernel runs it."""

from collections.abc import Sequence

from .._state.flat_buffer import FlatBuffer
from .._state.flat_group import FlatGroup
from .._state.narrow import NarrowBuffer
from .._state.slots import HALF, Key
from .backend import FlatBuffers


def old_and_new(
    group: FlatGroup, flat_buffers: FlatBuffers, keys: Sequence[Key], in_place: bool
) -> tuple[FlatBuffers, FlatBuffers]:
    """The buffers under `keys`, packed, and their destinations, which are followed by that of the half copy."""
    old = {key: flat_buffers[key].packed(writable=in_place) for key in keys}
    new = {
        key: each.overwritten() if in_place else allocate(group, key, len(flat_buffers)) for key, each in old.items()
    }
    if group.half_keys:
        is_reused = in_place and HALF in flat_buffers and flat_buffers[HALF].is_writable
        new[HALF] = flat_buffers[HALF] if is_reused else allocate(group, HALF, len(flat_buffers))
    return old, new


def allocate(group: FlatGroup, key: Key, count: int) -> FlatBuffer:
    """An uninitialized buffer from the pool of a group that has `count` buffers."""
    if key in group.narrow:
        return NarrowBuffer.empty(group, group.narrow[key], keep=count + 1)
    return FlatBuffer(group, group.pool.empty(group.shape, group.slot_spec(key).dtype, group.device, keep=count + 1))
