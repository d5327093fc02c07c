"""Walks an autograd graph."""

from collections.abc import Container, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from . import internals


def nodes_beneath(roots: Iterable[Any], skip: Container[Any] = ()) -> Iterator[Any]:
    """Yield `roots` and every node that they depend on, each once, without entering the nodes in `skip`."""
    seen = {None}
    nodes = [root for root in dict.fromkeys(roots) if root is not None and root not in skip]
    seen.update(nodes)
    for node in nodes:
        yield node
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                if child not in skip:
                    nodes.append(child)


def leaves_beneath(tensor: Tensor) -> tuple[dict[int, Tensor], bool]:
    """The leaves that `tensor` was computed from, by id, and whether a custom `autograd.Function` lies on the way."""
    if tensor.grad_fn is None:
        return {id(tensor): tensor}, False
    nodes = list(nodes_beneath([tensor.grad_fn]))
    leaves = [node.variable for node in nodes if type(node) is internals.AccumulateGrad]
    return dict(zip(map(id, leaves), leaves)), any(
        issubclass(kind, BackwardCFunction) for kind in set(map(type, nodes))
    )
