"""What the second pass over a packed group reads and writes, whichever kernel runs it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._base.tensors import to_device_async
from .._state.flat_buffer import FlatBuffer
from .._state.flat_group import FlatGroup
from .._state.packed import HALF, WEIGHTS
from .backend import FlatBuffers, UpdateArgs


def scalar_table(group: FlatGroup, update_args: Sequence[UpdateArgs]) -> Tensor:
    """A row for each leaf, on its device: for each turn, `go`, `gain`, and the coefficients."""
    scalars = [
        value
        for args in update_args  # a GPU stacks tensors of one dtype in one launch, and mixed ones in a launch each
        for value in (args.go.to(args.gain.dtype), args.gain, *(v for c in args.coefficients for v in c.values()))
    ]
    return to_device_async(torch.stack(torch.broadcast_tensors(*scalars), 1).to(group.dtype), group.device)


def old_and_new(
    group: FlatGroup, flat_buffers: FlatBuffers, update_args: Sequence[UpdateArgs], in_place: bool
) -> tuple[FlatBuffers, FlatBuffers]:
    """The weights and every turn's slots, packed; and their destinations, followed by that of the half copy."""

    def fresh(dtype: torch.dtype) -> FlatBuffer:
        return FlatBuffer(group, group.pool.empty(group.shape, dtype, group.device, keep=len(flat_buffers) + 1))

    def is_own(flat_buffer: FlatBuffer) -> bool:
        return flat_buffer.flat is not None and not (in_place and flat_buffer.shared)

    keys = [WEIGHTS, *((args.name, slot) for args in update_args for slot in args.fused.slot_names)]
    old = {key: flat_buffers[key] if is_own(flat_buffers[key]) else flat_buffers[key].copy() for key in keys}
    new = {key: flat_buffer.overwritten() if in_place else fresh(group.dtype) for key, flat_buffer in old.items()}
    if group.half:
        reusable = in_place and HALF in flat_buffers and is_own(flat_buffers[HALF])
        new[HALF] = flat_buffers[HALF] if reusable else fresh(group.half)
    return old, new
