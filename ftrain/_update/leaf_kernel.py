"""The compiled update of one large leaf on a CPU, for rules that need its norms but not its shape, such as LAMB.

Uncompiled and out of place, such a rule moves more memory than an optimizer that works in place. The kernel takes the
leaf as rows, so one compilation serves every shape.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._optim_core.resolved import Partition
from .._optim_core.stage import Slots, Stage
from .compiler import Kernel
from .leaf_batches import LeafBatch

Compile: TypeAlias = Callable[[Kernel, Sequence[Tensor]], Callable[..., None] | None]
"""`PackedBackend.compile`."""

VALUES = range(1 << 16, 1 << 30)
"""The sizes of the leaves that the kernel takes. The backend would cut a larger leaf into slices."""


class RuleArgs(NamedTuple):
    """What one rule needs for one group, beside the weights and the gradients."""

    rule: Stage
    slots: Mapping[str, str]
    """From the name that the rule uses for each slot to its name in the state."""
    coefficients: Slots
    """Each is 0-d, or has a number for each leaf of the group."""


@dataclass(frozen=True)
class LeafKernel:
    """The first row of `table` is the gradient's scale and then each rule's coefficients.

    `tensors` are the weights and every rule's slots, then their destinations, then the half copy if there is one.
    """

    rules: tuple[Stage, ...]
    slots: tuple[tuple[str, ...], ...]
    coefficients: tuple[tuple[str, ...], ...]

    def __call__(self, table: Tensor, grad: Tensor, *tensors: Tensor) -> None:
        param, row, taken = tensors[0], table[0].unbind(), 1
        results: list[Tensor] = []
        grad = grad.to(param.dtype) * row[0]
        for rule, keys, names in zip(self.rules, self.slots, self.coefficients):
            slots = {key: tensors[k] for k, key in enumerate(keys, 1 + len(results))}
            value, written = rule.apply(grad, param, slots, {name: row[k] for k, name in enumerate(names, taken)})
            grad, param = (value, param) if rule.role == "gradient" else (grad, value)
            results += [written[key] for key in keys]
            taken += len(names)
        for target, result in zip(tensors[1 + len(results) :], [param, *results, param]):
            target.copy_(result)


class CompiledLeaves:
    """Runs a `LeafKernel` on leaves of one group, which must have gradients and an update that applies."""

    def __init__(
        self, compile: Compile, partition: Partition, rules: Sequence[RuleArgs], grad_scale: Tensor, leaves: int
    ) -> None:
        self.compile, self.slot_names = compile, [name for args in rules for name in args.slots.values()]
        self.kernel = LeafKernel(
            partition.fused.rules + partition.fused_after.rules,
            tuple(tuple(args.slots) for args in rules),
            tuple(tuple(args.coefficients) for args in rules),
        )
        columns = [grad_scale, *(value for args in rules for value in args.coefficients.values())]
        self.table = torch.stack([column.expand(leaves) for column in columns], 1)

    @staticmethod
    def serves(partition: Partition) -> bool:
        return all(rule.scope == "elementwise" or rule._ignores_shape for _, rule in partition.prefixed)

    @staticmethod
    def takes(batch: LeafBatch) -> bool:
        """A padded leaf is left out, since a rule need not keep zeros at zero, and they would count in its norms."""
        return batch.size == 1 and batch.leaf_values in VALUES and not batch.is_padded

    def run(
        self, batch: LeafBatch, grad: Tensor, old: Tensor, new: Sequence[Tensor], slots: Mapping[str, Any], path: str
    ) -> dict[str, Tensor] | None:
        """Write the leaf's rows of `new`, the weights and half copy, and return its new slots. None if that failed."""
        old_slots = [batch.as_rows(slots[name][path]) for name in self.slot_names]
        if any(slot.dtype != old.dtype for slot in old_slots):
            return None
        new_slots, (weights, *half) = list(map(torch.empty_like, old_slots)), (flat[batch.rows] for flat in new)
        inputs = self.table[batch.positions], batch.as_rows(grad), old[batch.rows], *old_slots
        if (run := self.compile(self.kernel, arguments := [*inputs, weights, *new_slots, *half])) is None:
            return None
        run(*arguments)
        return dict(zip(self.slot_names, map(batch.from_rows, new_slots)))
