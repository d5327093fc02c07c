"""The scalar table: the numbers that an update kernel needs, in one row for each leaf of a group.

A row has, for each chain of rules in turn: `apply_mask`, `grad_scale`, and each rule's coefficients.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._base.tensors import to_device_async
from .._optim_core.fused_chain import Coefficients, FusedChain
from .._state.flat_group import FlatGroup
from .._state.slots import WEIGHTS, Key

Columns: TypeAlias = tuple[tuple[FusedChain, tuple[tuple[str, ...], ...]], ...]
"""Each chain, with the names of the coefficients of each of its rules."""


class UpdateArgs(NamedTuple):
    """The scalars for one chain of rules. Each tensor is 0-d, or has a value for each leaf."""

    fused: FusedChain
    apply_mask: Tensor
    """Whether the leaf is updated. If not, its weights and slots stay bit-identical."""
    grad_scale: Tensor
    """What the gradient is multiplied by first: the inverse of the loss scale, times the clips' factors."""
    coefficients: Coefficients


@dataclass(frozen=True, eq=False)
class TableLayout:
    """What the columns of a table mean, and which flat buffers its chains update."""

    partitions: tuple[str, ...]
    """The partition of each chain."""
    columns: Columns
    kernels: dict[Any, Any] = field(default_factory=dict)
    """Where the backends keep what they have made for this layout."""

    @cached_property
    def keys(self) -> list[Key]:
        """The weights, and then every chain's slots."""
        chains = zip(self.partitions, self.columns)
        return [WEIGHTS, *((name, slot) for name, (fused, _) in chains for slot in fused.slot_names)]


class ScalarTable(NamedTuple):
    layout: TableLayout
    values: Tensor
    """Of shape (leaves, columns), in the group's dtype and on its device."""
    seed: Tensor | None = None
    """For a narrow group, the seed of its stochastic rounding: a 0-d int32 tensor on the same device."""

    def with_seed(self, seed: Tensor) -> "ScalarTable":
        return self._replace(seed=to_device_async(seed, self.values.device))


def write_table(group: FlatGroup, chains: Sequence[UpdateArgs]) -> tuple[Columns, Tensor]:
    values = []
    for _, apply_mask, grad_scale, coefficients in chains:
        # A GPU stacks tensors of one dtype in one launch, and mixed ones in a launch each.
        values += [apply_mask.to(grad_scale.dtype), grad_scale, *(value for c in coefficients for value in c.values())]
    table = torch.stack([value.expand(len(group.leaf_ids)) for value in values], 1).to(group.dtype)
    columns = tuple((args.fused, tuple(map(tuple, args.coefficients))) for args in chains)
    return columns, table


def read_row(columns: Columns, row: Sequence[Any]) -> list[UpdateArgs]:
    """The inverse of `write_table`, for one row or for a value in place of each column."""
    chains, start = [], 0
    for fused, names_by_rule in columns:
        apply_mask, grad_scale, start = row[start], row[start + 1], start + 2
        coefficients = []
        for names in names_by_rule:
            coefficients.append(dict(zip(names, row[start:])))
            start += len(names)
        chains.append(UpdateArgs(fused, apply_mask, grad_scale, coefficients))
    return chains
