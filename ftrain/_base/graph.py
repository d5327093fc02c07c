"""Walks an autograd graph."""

import itertools
import operator
from collections.abc import Container, Iterable
from itertools import compress, repeat
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from . import internals

_children, _variable, _first = (
    operator.attrgetter("next_functions"),
    operator.attrgetter("variable"),
    operator.itemgetter(0),
)


def nodes_beneath(roots: Iterable[Any], skip: Container[Any] = (), most: int | None = None) -> list[Any]:
    """`roots` and every node that they depend on, each once, without entering `skip`. It stops at `most` children."""
    nodes = [root for root in dict.fromkeys(roots) if root is not None and root not in skip]
    seen = {None, *nodes}
    # The iterator reads `nodes` as it grows, so each edge is looked at in C, and only a new node costs bytecode.
    children = itertools.filterfalse(
        seen.__contains__, map(_first, itertools.chain.from_iterable(map(_children, nodes)))
    )
    for child in itertools.islice(itertools.filterfalse(skip.__contains__, children) if skip else children, most):
        seen.add(child)
        nodes.append(child)
    return nodes


def leaves_beneath(tensor: Tensor) -> tuple[dict[int, Tensor], bool]:
    """The leaves that `tensor` was computed from, by id, and whether a custom `autograd.Function` lies on the way."""
    if (root := tensor.grad_fn) is None:
        return {id(tensor): tensor}, False
    nodes = nodes_beneath([root])
    kinds = list(map(type, nodes))
    leaves = list(map(_variable, compress(nodes, map(operator.is_, kinds, repeat(internals.AccumulateGrad)))))
    return dict(zip(map(id, leaves), leaves)), any(map(issubclass, set(kinds), repeat(BackwardCFunction)))
