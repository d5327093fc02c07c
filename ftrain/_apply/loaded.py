"""`Loaded`: what `step.apply` gives a function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._base import internals
from .._base.containers import map_arguments
from .._base.modes import NO_CONTEXT, is_transformed, without_autocast
from .._base.precision import Policy, autocast
from .._base.tensors import HALF_DTYPES
from .._distributed.gathering import full_weights
from .._grad.buffers import private_buffers
from .._grad.emulation import Emulation, needs_emulation
from .._grad.leaves import LeafMaker
from .._grad.masters import Masters
from .._grad.upcast import Upcast
from .._state.averages import averaged_buffers, averaged_weights
from .._state.packed import PackedState
from .._state.sharding import to_local
from .._state.slots import HALF, WEIGHTS
from .guard import ApplyGuard


class Loaded:
    """A state's weights and buffers as a function gets them, and the precision that it runs in."""

    def __init__(
        self, packed: PackedState, policy: Policy, parameters: Mapping[int, nn.Parameter], averaged: bool
    ) -> None:
        layout, is_half = packed.layout, policy.compute in HALF_DTYPES
        self.packed, self.policy, self.is_half = packed, policy, is_half
        by_fsdp = layout.model.fsdp.params if layout.model.fsdp else {}
        weights: Sequence[Tensor]
        if averaged or layout.shard_specs:
            weights = full_weights(layout, averaged_weights(packed) if averaged else packed.weights(), "step.apply")
            weights = [to_local(w) if i in by_fsdp else w for i, w in enumerate(weights)]
            halves = []
        else:  # where a state has no half copy yet, autocast makes each leaf's when it is needed
            weights = packed.weights()
            halves = [
                group for group, by_key in packed.flat_buffers.items() if HALF in by_key or WEIGHTS in group.narrow
            ]
        found = packed.forward_weights_of(halves)
        found |= {i: internals.copy_on_write(weights[i]) for i in layout.mutable}
        maker = LeafMaker(packed, parameters, is_half, is_eager=not is_transformed())
        self.weights = maker.complete([found[i] if i in found else weights[i] for i in range(len(weights))], {}, None)
        self.half_leaf_ids = [i for group in halves for i in group.leaf_ids]
        buffers = averaged_buffers(packed) if averaged else packed.buffers
        self.buffers = private_buffers(buffers, layout.model, maker, self.weights, internals.copy_on_write)
        self.upcast_dtypes = maker.upcast_dtypes
        self.device_types = {device.type for device in set(packed.devices)} if is_half else set()
        self.emulates = needs_emulation(policy, packed.devices)

    def guard(self) -> ApplyGuard:
        packed, mutable = self.packed, self.packed.layout.mutable
        protected = [packed.frozen[i] if i in mutable else weight for i, weight in enumerate(self.weights)]
        upcast = Upcast(self.weights, Masters(packed, self.weights, self.half_leaf_ids)) if self.is_half else None
        return ApplyGuard(protected, packed.layout.paths, upcast)

    def run(self, guard: Any, fn: Callable[..., Any], params: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if dtypes := self.upcast_dtypes:
            args, kwargs = map_arguments(lambda t: t.float() if t.dtype in dtypes else t, (args, kwargs))
        precision = autocast(self.policy.compute, self.device_types) if self.is_half else without_autocast()
        with torch.no_grad(), precision, Emulation() if self.emulates else NO_CONTEXT, guard:
            return fn(params, *args, **kwargs)
