"""Generates the Triton kernel of the second pass from the rules' `apply` methods."""

import functools
from typing import Any

import torch

from ..._base.modes import tracing
from ..._state.slots import SlotSpec
from ..table import Columns, UpdateArgs, read_row
from . import runtime
from .codecs import STORES, BufferLines, random_bits
from .translate import Translator, literal


@functools.cache
def rule_kernel(columns: Columns, half: torch.dtype | None, specs: tuple[SlotSpec, ...]) -> Any:
    """The chains of `columns`, fused with the skip mask and the cast to half precision. It may raise `Untranslatable`.

    The kernel takes the tables of `kernels.py` and the scalar table; if any of `specs` is narrow, the rows' counters
    and the seed; the parts of the weights and of each slot; their destinations, which may be the same tensors; the half
    copy of wide weights, if there is one; and `write_all`. Unless that is set, the destinations already hold the old
    values, so a leaf that doesn't step costs nothing.
    """
    width = sum(2 + sum(map(len, names)) for _, names in columns)
    chains, buffers = read_row(columns, range(width)), [BufferLines(k, spec) for k, spec in enumerate(specs)]
    is_narrow, has_copy = any(spec.codec for spec in specs), half and not specs[0].codec
    any_applies = " | ".join(f"applies{k}" for k in range(len(chains)))
    # The flat buffers are read in whole rows. Written as products, the compiler can see that they are aligned.
    tile = [
        "at = offset // BLOCK * BLOCK + tl.arange(0, TILE)",
        "inside = tl.arange(0, TILE) < (count + BLOCK - 1) // BLOCK * BLOCK",
    ]
    if is_narrow:
        tile += [
            "rows = offset // BLOCK + tl.arange(0, TILE // BLOCK)",
            "rows_inside = tl.arange(0, TILE // BLOCK) * BLOCK < count",
            "counter = tl.load(row_counters + offset // BLOCK) + (tl.load(seed) + tl.arange(0, TILE))",
            *random_bits(),
        ]
    tile += [line for each in buffers for line in each.load()]
    tile += ["grad = gradient(sources, leaf, start, count)", *buffers[0].decode()]
    first_slot = 1
    for k, args in enumerate(chains):
        slots = buffers[first_slot : first_slot + len(args.fused.slot_names)]
        decode, encode = [line for s in slots for line in s.decode()], [line for s in slots for line in s.encode()]
        tile += _if(f"applies{k}", [*decode, *_chain(args, first_slot), *encode])
        first_slot += len(slots)
    tile += _if(any_applies, buffers[0].encode()) + [line for each in buffers for line in each.store()]
    tile += [f"tl.store(halves + at, {STORES[half].format('x0')}, mask=inside)"] if half and has_copy else []
    body = [
        "leaf, start, offset, count = locate(tile_leaves, extents)",
        f"row = scalars + {width} * leaf",
        *(f"applies{k} = tl.load(row + {args.apply_mask}) > 0" for k, args in enumerate(chains)),
        *_if(f"{any_applies} | (write_all != 0)", tile),
    ]
    tables = "tile_leaves", "extents", "sources", "scalars", *["row_counters", "seed"] * is_narrow
    parts = [name for side in ("old", "new") for each in buffers for name in each.parameters(side)]
    parameters = *tables, *parts, *["halves"] * bool(has_copy), "write_all"
    return runtime.define("update", parameters, tuple(body), ("write_all", *["seed"] * is_narrow))


def _if(condition: str, lines: list[str]) -> list[str]:
    return [f"if {condition}:", *(f"    {line}" for line in lines)] if lines else []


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
