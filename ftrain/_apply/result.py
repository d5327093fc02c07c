"""Makes what a function returns from `step.apply` independent of the state."""

import types
from collections.abc import Container, Iterator
from typing import Any

from torch import Tensor

from .. import tree
from .._base.containers import map_tensors
from .._base.errors import describe
from .._base.tensors import address
from .._modules.model import Model


def own_result(result: Any, model: Model, addresses: Container[int]) -> Any:
    """`result`, with a copy of each tensor whose memory is at one of `addresses`."""
    tensors = [result] if type(result) is Tensor else result if type(result) is tuple else [None]
    if all(type(tensor) is Tensor and address(tensor) not in addresses for tensor in tensors):
        return result
    _refuse_lazy_result(result, model)
    return map_tensors(lambda t: t.detach().clone() if address(t) in addresses else t, result, objects=True)


def _refuse_lazy_result(result: Any, model: Model) -> None:
    modules = {id(site.module) for site in model.sites}
    for leaf in tree.leaves(result):
        if isinstance(leaf, Iterator | types.CoroutineType) or id(getattr(leaf, "__self__", leaf)) in modules:
            raise TypeError(
                f"The function returned {describe(leaf)}, which would run after the modules have their own weights "
                "back. Return its results, such as a list, or use `with ftrain.bind(state) as model`."
            )
