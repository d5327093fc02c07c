"""The update leaf by leaf and out of place: the definition that the packed engine must match.

It is also the engine inside `torch.func` transforms, so it can be mapped and differentiated.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._base.tensors import constant, real, to_device_async, widest
from .._optim_core.fused_chain import Coefficients, FusedChain
from .._state.flat_buffer import FlatBuffer
from .._state.flat_group import FlatGroup
from .._state.packed import HALF, WEIGHTS
from .backend import FlatBuffers, UpdateArgs


class ReferenceUpdate:
    def __init__(self, group: FlatGroup, grads: Sequence[Tensor | None]) -> None:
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

    def prepare(self, flat_buffers: FlatBuffers, update_args: Sequence[UpdateArgs]) -> Callable[[], FlatBuffers]:
        new = {key: flat_buffer for key, flat_buffer in flat_buffers.items() if key != HALF}
        for args in update_args:
            keys = [WEIGHTS, *((args.name, slot) for slot in args.fused.slot_names)]
            rows = [
                self._advance(args.fused, *values, [new[key].leaves[k] for key in keys])
                for k, values in enumerate(zip(self.grads, *self._by_leaf(args)))
            ]
            new |= {key: FlatBuffer(self.group, leaves) for key, leaves in zip(keys, zip(*rows))}
        return lambda: new

    def _by_leaf(self, args: UpdateArgs) -> tuple[Sequence[Tensor], Sequence[Tensor], Sequence[Coefficients]]:
        """A turn's flag, gain and coefficients, for each leaf."""
        group, count = self.group, len(self.grads)

        def spread(value: Tensor, dtype: torch.dtype = group.dtype) -> Sequence[Tensor]:
            value = to_device_async(value, group.device).to(dtype)
            return value.unbind() if value.ndim else [value] * count

        rules = [{name: spread(value) for name, value in c.items()} for c in args.coefficients]
        coefficients = [[{name: values[k] for name, values in c.items()} for c in rules] for k in range(count)]
        return spread(args.go, torch.bool), spread(args.gain), coefficients

    def _advance(
        self, fused: FusedChain, grad: Tensor | None, go: Tensor, gain: Tensor, c: Coefficients, tensors: list[Tensor]
    ) -> list[Tensor]:
        param, *slots = map(real, tensors)
        # A gradient that won't be applied is zeroed first, or its NaN would reach a derivative through `where`.
        grad = torch.zeros_like(param) if grad is None else torch.where(go, grad, 0.0) * gain
        new_param, new_slots = fused.apply(grad, param, dict(zip(fused.slot_names, slots)), c)
        chosen = [torch.where(go, new, old) for new, old in zip([new_param, *new_slots.values()], [param, *slots])]
        return [torch.view_as_complex(tensor.contiguous()) for tensor in chosen] if self.group.is_complex else chosen
