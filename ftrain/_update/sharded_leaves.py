"""Runs rules that need whole leaves on sharded state: each leaf is gathered with its slots, updated, and cut again."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._optim_core.hyper_values import HyperValues
from .._optim_core.leafwise import LeafwiseUpdate, Leaves
from .._state.layout import Layout
from .._state.sharding import full_tensor, like_leaf


def update_gathered(
    layout: Layout,
    hyper: HyperValues,
    state: Mapping[str, Any],
    count: Tensor,
    apply_mask: Tensor,
    params: Leaves,
    grads: Leaves,
) -> tuple[Leaves, dict[str, Any]]:
    """This rank's new shards, and the partition's new slots. Every rank does the whole of the arithmetic.

    One leaf is whole at a time, unless a rule such as Prodigy sums over all of them.
    """
    is_global = any(rule.scope == "global" for _, rule in hyper.partition.prefixed)
    weights, new = {}, {name: dict(slot) if isinstance(slot, dict) else slot for name, slot in state.items()}
    for leaf_ids in [list(params)] if is_global else [[i] for i in params]:
        paths = {layout.paths[i]: i for i in leaf_ids}
        whole = {
            name: {path: full_tensor(slot[path]) for path in paths if path in slot} if isinstance(slot, dict) else slot
            for name, slot in sorted(state.items())
        }
        update = LeafwiseUpdate(hyper, layout.paths, whole, count, apply_mask)
        whole_params = {i: layout.full_tensor(i, params[i]) for i in leaf_ids}
        moved, _ = update.run(whole_params, {i: layout.full_tensor(i, grads[i]) for i in leaf_ids if i in grads})
        for i, weight in moved.items():
            spec = layout.shard_specs.get(i)
            weights[i] = spec.to_local(weight).clone(memory_format=torch.contiguous_format) if spec else weight
        for name, slot in update.state.items():
            if isinstance(slot, dict):
                new[name] |= {path: like_leaf(t, layout.shard_specs.get(paths[path])) for path, t in slot.items()}
            else:
                new[name] = slot
    return weights, new
