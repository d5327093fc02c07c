"""The kernel of the first pass, and the functions that generated kernels call. Import it only to launch one.

Each Triton program handles one tile of one leaf, which it locates through three tables:

- `tile_leaves`: the position of each tile's leaf in the group.
- `extents`, for each leaf: its first tile, its offset in the flat buffers, and its size.
- `sources`, for each leaf: the address of its gradient, and its dtype code from `tables.KINDS`.
"""

# mypy: ignore-errors

import torch
import triton
import triton.language as tl

from ..._state import slots
from . import tables

BLOCK, TILE = tl.constexpr(slots.BLOCK), tl.constexpr(tables.TILE)
FP32, FP16, BF16 = (tl.constexpr(tables.KINDS[dtype]) for dtype in (torch.float32, torch.float16, torch.bfloat16))


@triton.jit
def locate(tile_leaves, extents):
    """Return this tile's leaf, its start within the leaf, its offset in the flat buffers, and its element count."""
    tile = tl.program_id(0).to(tl.int64)
    leaf = tl.load(tile_leaves + tile).to(tl.int64)
    start = (tile - tl.load(extents + 3 * leaf)) * TILE
    offset = tl.load(extents + 3 * leaf + 1) + start
    count = tl.minimum(tl.load(extents + 3 * leaf + 2) - start, TILE).to(tl.int32)
    return leaf, start, offset, count


@triton.jit
def _read(address, count, dtype: tl.constexpr):
    """Load a tile, with zeros past `count`. Gradients have no padding, and a view may be unaligned."""
    lanes = tl.arange(0, TILE)
    if (count == TILE) & (address % 16 == 0):
        values = tl.load(tl.multiple_of(address.to(tl.pointer_type(dtype)), 16) + lanes)
    else:
        values = tl.load(address.to(tl.pointer_type(dtype)) + lanes, mask=lanes < count, other=0)
    return values


@triton.jit
def gradient(sources, leaf, start, count):
    """A tile of a leaf's gradient in float32, or zeros if it has none."""
    address, kind = tl.load(sources + 2 * leaf), tl.load(sources + 2 * leaf + 1)
    if kind == FP16:
        grad = _read(address + 2 * start, count, tl.float16).to(tl.float32)
    elif kind == BF16:
        grad = (_read(address + 2 * start, count, tl.uint16).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif kind == FP32:
        grad = _read(address + 4 * start, count, tl.float32)
    else:
        grad = tl.zeros((TILE,), tl.float32)
    return grad


@triton.jit
def to_bfloat16(value):
    """Round to nearest, ties to even. Done in integers, because Triton's interpreter truncates where a GPU rounds."""
    bits = value.to(tl.uint32, bitcast=True)
    rounded = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
    return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def load_bfloat16(pointers, mask):
    bits = tl.load(pointers.to(tl.pointer_type(tl.uint16)), mask=mask, other=0)
    return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def by_value(by_row):
    """Repeat a number of each of a tile's rows for all the row's values."""
    return tl.reshape(tl.broadcast_to(by_row[:, None], (TILE // BLOCK, BLOCK)), (TILE,))


@triton.jit
def largest_by_row(values):
    return tl.max(tl.reshape(tl.abs(values), (TILE // BLOCK, BLOCK)), 1)


@triton.jit(do_not_specialize_on_alignment=["scale"])
def squares(tile_leaves, extents, sources, scale, sums):
    """Write each tile's sum of unscaled squares to `sums[tile]`. With no atomics, the total is deterministic."""
    leaf, start, _, count = locate(tile_leaves, extents)
    grad = gradient(sources, leaf, start, count) * tl.div_rn(1.0, tl.load(scale))
    tl.store(sums + tl.program_id(0), tl.sum(grad * grad, 0).to(tl.float64))


@triton.jit
def total(values, COUNT: tl.constexpr):
    """The sum of a float64 vector, in a fixed order."""
    lanes, sums = tl.arange(0, TILE), tl.zeros((TILE,), tl.float64)
    for start in range(0, COUNT, TILE):
        sums += tl.load(values + start + lanes, mask=start + lanes < COUNT, other=0)
    return tl.sum(sums, 0)


@triton.jit
def maximum(a, b):
    """As in torch, a NaN wins."""
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def minimum(a, b):
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def lerp(a, b, weight):
    """As in torch, it is exact at both ends."""
    return tl.where(tl.abs(weight) < 0.5, a + weight * (b - a), b - (b - a) * (1 - weight))


@triton.jit
def round_to_even(x):
    low = tl.floor(x)
    is_odd = tl.floor(low / 2) * 2 != low
    return tl.where((x - low > 0.5) | ((x - low == 0.5) & is_odd), low + 1, low)


# Triton's interpreter has no libdevice. These take float64, in which the plain formulas are precise enough.


@triton.jit
def power(x, y):
    size = tl.where((y == 0) | (x == 1), 1, tl.exp(y * tl.log(tl.abs(x))))
    signed = tl.where(tl.floor(y / 2) * 2 == y, size, -size)
    return tl.where(x < 0, tl.where(tl.floor(y) == y, signed, tl.sqrt(x)), size)


@triton.jit
def log1p(x):
    return tl.where(tl.abs(x) < 1e-5, x - x * x / 2 + x * x * x / 3, tl.log(1 + x))


@triton.jit
def expm1(x):
    return tl.where(tl.abs(x) < 1e-5, x + x * x / 2 + x * x * x / 6, tl.exp(x) - 1)


@triton.jit
def tanh(x):
    change = expm1(-2 * tl.abs(x))
    return tl.where(x < 0, change, -change) / (2 + change)


INTERPRETED = not isinstance(squares, triton.JITFunction)
"""Whether `TRITON_INTERPRET` was set at import. The kernels then run on the host, and can read only its memory."""
