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
from ..optim._maths import Coefficients, Maths
from .job import Columns, Turn


class ReferenceJob:
    def __init__(self, group: Group, grads: Sequence[Tensor | None]) -> None:
        self.group = group
        self.grads = [None if grad is None else real(grad).to(group.dtype) for grad in grads]

    def squares(self, unscale: Tensor) -> Tensor:
        wide = widest(self.group.device)
        total = constant(0.0, wide, self.group.device)
        unscale = unscale.to(self.group.dtype)
        for grad in self.grads:
            if grad is not None:
                total = total + (grad * unscale).square().sum(dtype=wide)
        return total

    def prepare(self, columns: Columns, turns: Sequence[Turn]) -> Callable[[], Columns]:
        new = {key: column for key, column in columns.items() if key != HALF}
        for turn in turns:
            keys = [WEIGHTS, *((turn.name, slot) for slot in turn.maths.slot_names)]
            rows = [
                self._advance(turn.maths, *values, [new[key].leaves[k] for key in keys])
                for k, values in enumerate(zip(self.grads, *self._by_leaf(turn)))
            ]
            new |= {key: Column(self.group, leaves) for key, leaves in zip(keys, zip(*rows))}
        return lambda: new

    def _by_leaf(self, turn: Turn) -> tuple[Sequence[Tensor], Sequence[Tensor], Sequence[Coefficients]]:
        """A turn's flag, gain and coefficients, for each leaf."""
        group, count = self.group, len(self.grads)

        def spread(value: Tensor, dtype: torch.dtype = group.dtype) -> Sequence[Tensor]:
            value = send(value, group.device).to(dtype)
            return value.unbind() if value.ndim else [value] * count

        rules = [{name: spread(value) for name, value in c.items()} for c in turn.coefficients]
        coefficients = [[{name: values[k] for name, values in c.items()} for c in rules] for k in range(count)]
        return spread(turn.go, torch.bool), spread(turn.gain), coefficients

    def _advance(
        self, maths: Maths, grad: Tensor | None, go: Tensor, gain: Tensor, c: Coefficients, tensors: list[Tensor]
    ) -> list[Tensor]:
        param, *slots = map(real, tensors)
        # A gradient that won't be applied is zeroed first, or its NaN would reach a derivative through `where`.
        grad = torch.zeros_like(param) if grad is None else torch.where(go, grad, 0.0) * gain
        new_param, new_slots = maths.apply(grad, param, dict(zip(maths.slot_names, slots)), c)
        chosen = [torch.where(go, new, old) for new, old in zip([new_param, *new_slots.values()], [param, *slots])]
        return [torch.view_as_complex(tensor.contiguous()) for tensor in chosen] if self.group.is_complex else chosen
