"""Triton kernels for the squared gradient norm and the Adam update. Only this module imports Triton.

Each Triton program handles one tile of one leaf, which it locates through three tables:

- `tile_leaves`: the position of each tile's leaf in the group.
- `extents`, for each leaf: its first tile, its offset in the flat buffers, and its size.
- `sources`, for each leaf: the address of its gradient, and its dtype code from `tables.KINDS`.
"""

# mypy: ignore-errors

import torch
import triton
import triton.language as tl

from ..._state import flat_group
from . import tables

BLOCK, TILE = tl.constexpr(flat_group.BLOCK), tl.constexpr(tables.TILE)
FP32, FP16, BF16 = (tl.constexpr(tables.KINDS[dtype]) for dtype in (torch.float32, torch.float16, torch.bfloat16))


@triton.jit
def _locate(tile_leaves, extents):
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
def _gradient(sources, leaf, start, count):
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
def _to_bfloat16(value):
    """Round to nearest, ties to even. Done in integers, because Triton's interpreter truncates where a GPU rounds."""
    bits = value.to(tl.uint32, bitcast=True)
    rounded = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
    return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def squares(tile_leaves, extents, sources, unscale, sums):
    """Write each tile's sum of squares to `sums[tile]`. With no atomics, the total is deterministic."""
    leaf, start, _, count = _locate(tile_leaves, extents)
    grad = _gradient(sources, leaf, start, count) * tl.load(unscale).to(tl.float32)
    tl.store(sums + tl.program_id(0), tl.sum(grad * grad, 0).to(tl.float64))


@triton.jit(do_not_specialize=["write_all"])
def adam(
    tile_leaves,
    extents,
    sources,
    scalars,
    weights,
    means,
    mean_squares,
    new_weights,
    new_means,
    new_mean_squares,
    halves,
    write_all,
    DECOUPLED: tl.constexpr,
    MAXIMIZE: tl.constexpr,
):
    """`optim.adam.apply`, fused with the skip mask and the cast to half precision.

    The new buffers may alias the old buffers, and `halves` may be None. `scalars` is the scalar table, with Adam's
    `COEFFICIENTS`. Unless `write_all` is set, the new buffers already hold the old values, so a skipped leaf costs
    nothing.
    """
    leaf, start, offset, count = _locate(tile_leaves, extents)
    row = scalars + 9 * leaf
    go = tl.load(row) > 0
    if go | (write_all != 0):
        gain, intake1, intake2, beta2 = tl.load(row + 1), tl.load(row + 2), tl.load(row + 3), tl.load(row + 4)
        step_size, correction, eps, decay = tl.load(row + 5), tl.load(row + 6), tl.load(row + 7), tl.load(row + 8)

        # The packed buffers are read in whole rows. Written as products, the compiler can see that they are aligned.
        at = offset // BLOCK * BLOCK + tl.arange(0, TILE)
        inside = tl.arange(0, TILE) < (count + BLOCK - 1) // BLOCK * BLOCK
        weight = tl.load(weights + at, mask=inside, other=0)
        mean = tl.load(means + at, mask=inside, other=0)
        square = tl.load(mean_squares + at, mask=inside, other=0)

        if go:
            grad = _gradient(sources, leaf, start, count) * gain
            if MAXIMIZE:
                grad = -grad
            if DECOUPLED:
                weight = decay * weight
            else:
                grad = grad + decay * weight
            mean = mean + intake1 * (grad - mean)
            square = beta2 * square + intake2 * grad * grad
            weight = weight - tl.div_rn(step_size * mean, tl.sqrt_rn(square) * correction + eps)

        tl.store(new_weights + at, weight, mask=inside)
        tl.store(new_means + at, mean, mask=inside)
        tl.store(new_mean_squares + at, square, mask=inside)
        if halves is not None:
            half = _to_bfloat16(weight) if halves.dtype.element_ty == tl.bfloat16 else weight.to(tl.float16)
            tl.store(halves + at, half, mask=inside)


INTERPRETED = not isinstance(adam, triton.JITFunction)
"""Whether `TRITON_INTERPRET` was set at import. The kernels then run on the host, and can read only its memory."""
