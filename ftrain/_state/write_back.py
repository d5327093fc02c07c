"""Copies a state's values into its modules for good, as `write_back` and `step.edit` do."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .._base import internals
from .._base.tensors import address
from .._modules.binding import buffer_tables, check_buffers_are_known
from .._modules.model import RELEASED, WRITTEN_AT, Model
from .packed import PackedState
from .sharding import assign, is_dtensor


def write_to_modules(packed: PackedState, weights: Sequence[Tensor]) -> None:
    """Give each parameter and buffer new memory, except a frozen parameter that already shares the state's."""
    model = packed.layout.model
    tables = buffer_tables(model, packed.buffers)
    check_buffers_are_known(model, packed.buffers)
    for i in model.owners:
        param, weight = model.parameter(i), weights[i]
        if is_dtensor(param):
            assign(param, weight)
        elif (
            getattr(param, RELEASED, False)
            or address(param) != address(weight)
            or param.data_ptr() != weight.data_ptr()
        ):
            param.data = weight.to(param.device, param.dtype, copy=True)
            vars(param).pop(RELEASED, None)
    _write_buffers(model, tables)
    model.caches[WRITTEN_AT] = packed.calls
    for site in model.sites:
        _derive_weights(site.module)
        if isinstance(site.module, nn.RNNBase):
            site.module.flatten_parameters()


def _derive_weights(module: nn.Module) -> None:
    """Update the weights that a hook would otherwise compute only at the next call."""
    for hook in internals.forward_pre_hooks(module):
        if isinstance(hook, BasePruningMethod | WeightNorm):
            hook(module, ())
        elif isinstance(hook, SpectralNorm):
            setattr(module, hook.name, hook.compute_weight(module, do_power_iteration=False))


def _write_buffers(model: Model, tables: dict[str, dict[str, Tensor]]) -> None:
    copies: dict[int, Tensor] = {}
    for site in model.sites:
        module_buffers = internals.buffer_table(site.module)
        site.buffer_names.update(tables[site.path])
        for name in module_buffers | tables[site.path]:
            old, new = module_buffers.get(name), tables[site.path].get(name)
            if new is not None and id(new) not in copies:
                is_cast = old is not None and old.is_floating_point() and new.is_floating_point()
                dtype: torch.dtype = old.dtype if old is not None and is_cast else new.dtype
                copies[id(new)] = new.to(new.device if old is None else old.device, dtype, copy=True)
            module_buffers[name] = None if new is None else copies[id(new)]
            vars(site.module).pop(name, None)
