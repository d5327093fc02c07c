"""Holds a compiled step's writes to a donated state back until all else is computed, and notes when they begin.

An error before that point, such as running out of memory in the forward pass, has left the state whole.
"""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor, fx


class _Writes(threading.local):
    have_begun = False


writes = _Writes()


def _begin_writes(results: Sequence[Tensor]) -> Tensor:
    token = torch.ones((), dtype=torch.bool, device=results[0].device)
    writes.have_begun = True
    return token


_library = torch.library.Library("ftrain", "FRAGMENT")
_library.define("begin_writes(Tensor[] results) -> Tensor")
_library.impl("begin_writes", _begin_writes, "CompositeExplicitAutograd")
_library.impl("begin_writes", lambda results: results[0].new_empty((), dtype=torch.bool), "Meta")


def held_back(graph: fx.Graph, values: Sequence[fx.Node], results: Sequence[fx.Node]) -> list[fx.Node]:
    """`values` again, in nodes that a compiler can't move ahead of `results`, since it can't see into the operator."""
    aten, token = torch.ops.aten, graph.call_function(torch.ops.ftrain.begin_writes.default, (list(results),))
    held = []
    for value in values:
        own = graph.call_function(aten.to.dtype_layout, (token,), {"device": value.meta["val"].device})
        held.append(graph.call_function(aten.where.ScalarOther, (own, value, 0)))
    return held
