"""Checks each Triton kernel against torch's result for the same code, before its first use on a device."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ... import tree
from ..._base.errors import first_line
from ..._base.interrupts import interruptible
from ..._state.flat_buffer import FlatBuffer
from ..._state.flat_group import FlatGroup, Leaf
from ..._state.narrow import NarrowBuffer
from ..._state.slots import HALF, WEIGHTS, SlotSpec
from ..backend import FlatBuffers
from ..reference import ReferenceUpdate
from ..table import Columns, ScalarTable, TableLayout, read_row
from .scalar_kernel import ScalarKernel
from .tables import KINDS, TILE
from .update import TritonUpdate

_GRADIENTS = [(dtype, start) for dtype in KINDS for start in (0, 1)]
"""Each gradient dtype, aligned and unaligned. Two more leaves follow: one without a gradient, and one masked out."""
_SIZE = TILE + 131
_MOST_DIFFERING = 0.002
"""The share of a buffer that may differ. Rounding can flip a sign or a comparison, where a fault spoils a tile."""


@functools.cache
def failure(
    device: torch.device,
    half: torch.dtype | None = None,
    columns: Columns | None = None,
    specs: Sequence[SlotSpec] = (),
) -> str | None:
    """Return why the kernel for `columns` (or the norm kernel, if that is None) is unusable, or None if it works.

    This compiles the kernel and synchronizes with the device, once per process.
    """
    return _failure(device, _agrees, device, half, columns, specs)


def scalar_failure(kernel: ScalarKernel, cases: Sequence[tuple[Any, Callable[[], Any]]]) -> str | None:
    """The same for a kernel of scalar work. Each case has its inputs, and a function that gives its right results."""

    def agrees(inputs: Any, expected: Callable[[], Any]) -> bool:
        pairs = zip(tree.leaves(kernel(*tree.leaves(inputs))), tree.leaves(expected()), strict=True)
        tensors = [(a.double(), b.double()) for a, b in pairs if isinstance(a, Tensor)]
        return all(torch.allclose(a, b, 1e-6, 1e-12, equal_nan=True) for a, b in tensors)

    return _failure(kernel.device, lambda: all(itertools.starmap(agrees, cases)))


def _failure(device: torch.device, agrees: Callable[..., bool], *arguments: Any) -> str | None:
    try:
        with _sync_allowed(device):
            is_right = interruptible(agrees, *arguments)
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


def _agrees(device: torch.device, half: torch.dtype | None, columns: Columns | None, specs: Sequence[SlotSpec]) -> bool:
    def wave(frequency: float, size: int = _SIZE) -> Tensor:
        return torch.arange(size, dtype=torch.float32, device=device).mul(frequency).sin()

    grads = [wave(k + 1, _SIZE + start).to(dtype)[start:] for k, (dtype, start) in enumerate(_GRADIENTS)]
    given, count = [*grads, None, wave(0.1)], len(grads) + 2
    layout = TableLayout(tuple(map(str, range(len(columns or ())))), columns or ())
    narrow = tuple((key, spec) for key, spec in zip(layout.keys, specs) if spec.codec)
    leaf = Leaf((_SIZE,), (1,), torch.float32, torch.float32, False, half, narrow=narrow)
    group = FlatGroup(dict.fromkeys(range(count), leaf), ("check",), device)
    reference, pure, donated = (
        ReferenceUpdate(group, given),
        TritonUpdate(group, given, False),
        TritonUpdate(group, given, True),
    )
    if columns is None:
        scale = torch.full((), 2.0, dtype=torch.float32, device=device)
        is_close = torch.allclose(pure.sum_squares(scale).sum(), reference.sum_squares(scale), rtol=1e-5)
        grads[2][-1] = torch.inf
        return is_close and not pure.sum_squares(scale).sum().isfinite()

    flat_buffers: FlatBuffers = {}
    for k, (key, spec) in enumerate(zip(layout.keys, specs)):
        leaves = [wave(k + j / 9).abs() for j in range(count)]
        flat_buffers[key] = NarrowBuffer.of(group, spec, leaves) if spec.codec else FlatBuffer(group, leaves).copy()
    # Coefficients so large that every term counts. Some leaves get zeros, for the rules that choose by a coefficient.
    width = sum(2 + sum(map(len, names)) for _, names in columns)
    values = (0.55 + 0.3 * wave(1.3, count * width)).view(count, width)
    values[0, ::2], values[1, 1::2] = 0, 0
    for k, args in enumerate(read_row(columns, values.unbind(1))):
        args.apply_mask.fill_(1)[-1] = 0
        args.apply_mask[2 + k % 2] = k == 0
    table = ScalarTable(layout, values, torch.full((), 12345, dtype=torch.int32, device=device))
    expected = reference.prepare(flat_buffers, table)()
    for update in (pure, donated):
        found = {key: torch.stack([*each.leaves]) for key, each in update.prepare(flat_buffers, table)().items()}
        for key in layout.keys:
            are_close = torch.isclose(found[key], torch.stack([*expected[key].leaves]), 1e-4, 1e-5, equal_nan=True)
            if (~are_close).float().mean() > _MOST_DIFFERING:
                return False
        if (
            half
            and HALF in group.half_keys
            and not torch.allclose(found[HALF], found[WEIGHTS].to(half), 0, 0, equal_nan=True)
        ):
            return False
    return True
