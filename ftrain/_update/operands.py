"""What the second pass over a packed group reads and writes, whichever kernel runs it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._state.column import Column
from .._state.contents import HALF, WEIGHTS
from .._state.group import Group
from .._tensors import send
from .job import Columns, Turn


def scalar_table(group: Group, turns: Sequence[Turn]) -> Tensor:
    """A row for each leaf, on its device: for each turn, `go`, `gain`, and the coefficients."""
    scalars = [
        value
        for turn in turns  # a GPU stacks tensors of one dtype in one launch, and mixed ones in a launch each
        for value in (turn.go.to(turn.gain.dtype), turn.gain, *(v for c in turn.coefficients for v in c.values()))
    ]
    return send(torch.stack(torch.broadcast_tensors(*scalars), 1).to(group.dtype), group.device)


def old_and_new(group: Group, columns: Columns, turns: Sequence[Turn], in_place: bool) -> tuple[Columns, Columns]:
    """The weights and every turn's slots, packed; and their destinations, followed by that of the half copy."""

    def fresh(dtype: torch.dtype) -> Column:
        return Column(group, group.pool.empty(group.shape, dtype, group.device, keep=len(columns) + 1))

    def is_own(column: Column) -> bool:
        return column.flat is not None and not (in_place and column.shared)

    keys = [WEIGHTS, *((turn.name, slot) for turn in turns for slot in turn.maths.slot_names)]
    old = {key: columns[key] if is_own(columns[key]) else columns[key].copy() for key in keys}
    new = {key: column.overwritten() if in_place else fresh(group.dtype) for key, column in old.items()}
    if group.half:
        reusable = in_place and HALF in columns and is_own(columns[HALF])
        new[HALF] = columns[HALF] if reusable else fresh(group.half)
    return old, new
