"""Generates the Triton kernel of the second pass from the rules' `apply` methods."""

import functools
from typing import Any

import torch

from ..._base.modes import tracing
from ..table import Columns, UpdateArgs, read_row
from . import runtime
from .translate import Translator, literal

_HALVES = {torch.float16: "x0.to(tl.float16)", torch.bfloat16: "to_bfloat16(x0)"}


@functools.cache
def rule_kernel(columns: Columns, half: torch.dtype | None) -> Any:
    """The chains of `columns`, fused with the skip mask and the cast to half precision. It may raise `Untranslatable`.

    The kernel takes the tables of `kernels.py` and the scalar table; the weights and each slot; their destinations,
    which may be the same buffers; the half copy, if there is one; and `write_all`. Unless that is set, the destinations
    already hold the old values, so a leaf that doesn't step costs nothing.
    """
    width = sum(2 + sum(map(len, names)) for _, names in columns)
    count = 1 + sum(len(fused.slot_names) for fused, _ in columns)
    masks = [args.apply_mask for args in read_row(columns, range(width))]
    body = [
        "leaf, start, offset, count = locate(tile_leaves, extents)",
        f"row = scalars + {width} * leaf",
        *(f"applies{k} = tl.load(row + {column}) > 0" for k, column in enumerate(masks)),
        f"if {' | '.join(f'applies{k}' for k in range(len(masks)))} | (write_all != 0):",
        # The flat buffers are read in whole rows. Written as products, the compiler can see that they are aligned.
        "    at = offset // BLOCK * BLOCK + tl.arange(0, TILE)",
        "    inside = tl.arange(0, TILE) < (count + BLOCK - 1) // BLOCK * BLOCK",
        *(f"    x{k} = tl.load(old{k} + at, mask=inside, other=0)" for k in range(count)),
        "    grad = gradient(sources, leaf, start, count)",
    ]
    first_slot = 1
    for k, args in enumerate(read_row(columns, range(width))):
        body += [f"    if applies{k}:", *(f"        {line}" for line in _chain(args, first_slot))]
        first_slot += len(args.fused.slot_names)
    body += [f"    tl.store(new{k} + at, x{k}, mask=inside)" for k in range(count)]
    body += [f"    tl.store(halves + at, {_HALVES[half]}, mask=inside)"] if half else []
    buffers = [f"{side}{k}" for side in ("old", "new") for k in range(count)] + ["halves"] * bool(half)
    parameters = "tile_leaves", "extents", "sources", "scalars", *buffers, "write_all"
    return runtime.define("update", parameters, tuple(body), ("write_all",))


def _chain(args: UpdateArgs, first_slot: int) -> list[str]:
    """The lines that give `x0`, the weights, and the chain's slots their new values. `args` holds column numbers."""
    translator, fused = Translator(literal), args.fused
    variables = ["x0", *(f"x{k}" for k in range(first_slot, first_slot + len(fused.slot_names)))]

    def example(variable: str, *shape: int) -> torch.Tensor:
        return translator.bind(torch.ones(shape, dtype=torch.float32, device="cpu"), variable)

    def column(number: Any) -> torch.Tensor:
        translator.lines.append(f"c{number} = tl.broadcast_to(tl.load(row + {number}), (TILE,))")
        return example(f"c{number}")

    (param, *slots), grad = (example(variable, 2, 3) for variable in variables), example("grad", 2, 3)
    grad_scale, coefficients = (
        column(args.grad_scale),
        [{n: column(k) for n, k in c.items()} for c in args.coefficients],
    )
    with tracing(), translator:
        param, new = fused.apply(grad * grad_scale, param, dict(zip(fused.slot_names, slots)), coefficients)
    results = [translator.source(value, torch.float32) for value in (param, *new.values())]
    return [*translator.lines, f"{', '.join(variables)} = {', '.join(results)}"]
