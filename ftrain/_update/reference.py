"""The update leaf by leaf and out of place: the definition that the packed engine must match.

It is also the engine inside `torch.func` transforms, so it can be mapped and differentiated.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._state.column import Column
from .._state.contents import HALF, WEIGHTS
from .._state.group import Group
from .._tensors import constant, real, send, widest
from .job import Columns, Turn


class ReferenceJob:
    def __init__(self, group: Group, grads: Sequence[Tensor | None]) -> None:
        self.group = group
        self.grads = [None if grad is None else real(grad).to(group.dtype) for grad in grads]

    def squares(self, unscale: Tensor) -> Tensor:
        wide = widest(self.group.device)
        total = constant(0.0, wide, self.group.device)
        for grad in self.grads:
            if grad is not None:
                total = total + (grad * unscale.to(grad.dtype)).square().sum(dtype=wide)
        return total

    def prepare(self, columns: Columns, turns: Sequence[Turn]) -> Callable[[], Columns]:
        new = {key: column for key, column in columns.items() if key != HALF}
        for turn in turns:
            keys = [WEIGHTS, *((turn.name, slot) for slot in turn.maths.slot_names)]
            rows = [self._advance(k, turn, [new[key].leaves[k] for key in keys]) for k in range(len(self.grads))]
            new |= {key: Column(self.group, leaves) for key, leaves in zip(keys, zip(*rows))}
        return lambda: new

    def _advance(self, k: int, turn: Turn, tensors: list[Tensor]) -> list[Tensor]:
        group, (param, *slots) = self.group, map(real, tensors)

        def own(value: Tensor) -> Tensor:
            return send(value[k] if value.ndim else value, group.device)

        go, grad = own(turn.go), self.grads[k]
        # A gradient that won't be applied is zeroed first, or its NaN would reach a derivative through `where`.
        grad = torch.zeros_like(param) if grad is None else torch.where(go, grad, 0.0) * own(turn.gain).to(group.dtype)
        coefficients = [{name: own(value).to(group.dtype) for name, value in c.items()} for c in turn.coefficients]
        new_param, new_slots = turn.maths.apply(grad, param, dict(zip(turn.maths.slot_names, slots)), coefficients)
        chosen = [torch.where(go, new, old) for new, old in zip([new_param, *new_slots.values()], [param, *slots])]
        return [torch.view_as_complex(tensor.contiguous()) for tensor in chosen] if group.is_complex else chosen
