"""Checks each Triton kernel against the reference update on a small group, before its first use on a device."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..._base.errors import first_line
from ..._base.interrupts import interruptible
from ..._optim_core.fused_chain import FusedChain
from ..._state.flat_buffer import FlatBuffer
from ..._state.flat_group import FlatGroup, Leaf
from ..._state.slots import HALF, WEIGHTS
from ..reference import ReferenceUpdate
from ..table import ScalarTable, TableLayout, UpdateArgs, write_table
from .tables import KINDS, TILE
from .update import TritonUpdate

_GRADIENTS = [(dtype, start) for dtype in KINDS for start in (0, 1)]
"""Each gradient dtype, aligned and unaligned. Two more leaves follow: one without a gradient, and one masked out."""
_SIZE = TILE + 131
_HYPER = {"lr": 0.5, "eps": 0.25, "weight_decay": 0.3, "step": 3.0}
"""Large enough that every term affects the result."""


@functools.cache
def failure(device: torch.device, half: torch.dtype | None = None, fused: FusedChain | None = None) -> str | None:
    """Return why the kernel for `fused` (or the norm kernel, if `fused` is None) is unusable, or None if it works.

    This compiles the kernel and synchronizes with the device, once per process.
    """
    try:
        with _sync_allowed(device):
            is_right = interruptible(_agrees, device, half, fused)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return first_line(error)
    return None if is_right else "its results differ from the reference's"


@contextmanager
def _sync_allowed(device: torch.device) -> Iterator[None]:
    """Turn off CUDA's sync debug mode, so that a user who enables it doesn't fail the check and get another kernel."""
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    try:
        if mode:
            torch.cuda.set_sync_debug_mode(0)
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


def _agrees(device: torch.device, half: torch.dtype | None, fused: FusedChain | None) -> bool:
    def wave(frequency: float, size: int = _SIZE) -> Tensor:
        return torch.arange(size, dtype=torch.float32, device=device).mul(frequency).sin()

    def number(value: float) -> Tensor:
        return torch.full((), value, dtype=torch.float64, device=device)

    grads = [wave(k + 1, _SIZE + start).to(dtype)[start:] for k, (dtype, start) in enumerate(_GRADIENTS)]
    given, count = [*grads, None, wave(0.1)], len(grads) + 2
    leaf = Leaf((_SIZE,), (1,), torch.float32, torch.float32, False, half)
    group = FlatGroup(dict.fromkeys(range(count), leaf), ("check",), device)
    reference, pure, donated = (
        ReferenceUpdate(group, given),
        TritonUpdate(group, given, False),
        TritonUpdate(group, given, True),
    )
    if fused is None:
        is_close = torch.allclose(pure.sum_squares(number(0.5)), reference.sum_squares(number(0.5)), rtol=1e-5)
        grads[2][-1] = torch.inf
        return is_close and not pure.sum_squares(number(0.5)).isfinite()

    keys = [WEIGHTS, *(("check", slot) for slot in fused.slot_names)]
    flat_buffers = {
        key: FlatBuffer(group, [wave(k + j / 9).abs() for j in range(count)]).copy() for k, key in enumerate(keys)
    }
    hyper = {name: number(value) for name, value in _HYPER.items()} | {"betas": (number(0.6), number(0.8))}
    apply_mask = torch.arange(count, device=device) < count - 1
    columns, values = write_table(
        group, [UpdateArgs(fused, apply_mask, number(0.7), [fused.rules[0].coefficients(hyper)])]
    )
    table = ScalarTable(TableLayout(("check",), columns), values)
    expected = reference.prepare(flat_buffers, table)()
    for update in (pure, donated):
        found = {
            key: torch.stack(flat_buffer.leaves) for key, flat_buffer in update.prepare(flat_buffers, table)().items()
        }
        if not all(torch.allclose(found[key], torch.stack(expected[key].leaves), 1e-5, 1e-5) for key in keys):
            return False
        if half and not torch.equal(found[HALF], found[WEIGHTS].to(half)):
            return False
    return True
