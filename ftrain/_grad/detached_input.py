"""Finds an inner derivative that would miss a path, since the loss gets its arguments cut from their graphs."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .. import tree
from .._base import internals
from .._base.graph import nodes_beneath


def misses_a_path(outputs: Any, inputs: Any, copies: Sequence[tuple[Tensor, Tensor]]) -> bool:
    """Whether `torch.autograd.grad(outputs, inputs)` would miss a term. `copies` is `Inputs.detached`."""
    reached = _beneath(_node(tensor) for tensor in _recorded(outputs))
    originals = {id(copy): original for copy, original in copies}
    for tensor in _recorded(inputs):
        target = _node(originals.get(id(tensor), tensor))
        if id(tensor) in originals and target in reached:
            return True
        used = [original for copy, original in copies if copy is not tensor and _is_in(copy, reached)]
        nodes = [_node(other) for other in used if other is tensor or _node(other) is not target]
        if target in _beneath(nodes):
            return True
    return False


def _is_in(tensor: Tensor, nodes: set[Any]) -> bool:
    return tensor.requires_grad and _node(tensor) in nodes


def _recorded(value: Any) -> list[Tensor]:
    tensors = [leaf for leaf in tree.leaves(value) if isinstance(leaf, Tensor)]
    return [tensor for tensor in tensors if tensor.requires_grad and internals.level_of(tensor) == -1]


def _node(tensor: Tensor) -> Any:
    try:
        return tensor.grad_fn or get_gradient_edge(tensor).node
    except AssertionError:  # a view that was made under no_grad requires grad, yet is in no graph
        return None


def _beneath(starts: Iterable[Any]) -> set[Any]:
    return set(nodes_beneath(starts))
