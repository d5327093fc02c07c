"""Walks an autograd graph."""

import itertools
import operator
from collections.abc import Container, Iterable
from functools import partial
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
_grad_fn = operator.attrgetter("grad_fn")
_is_custom = partial(type.__subclasscheck__, BackwardCFunction)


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


def leaves_beneath(*tensors: Tensor) -> tuple[dict[int, Tensor], set[str]]:
    """The leaves that `tensors` were computed from, by id, and the names of the custom nodes on the way."""
    roots = list(map(_grad_fn, tensors))
    nodes = nodes_beneath(roots)
    kinds = list(map(type, nodes))
    leaves = list(map(_variable, compress(nodes, map(operator.is_, kinds, repeat(internals.AccumulateGrad)))))
    leaves += compress(tensors, map(operator.is_, roots, repeat(None)))
    custom = filter(_is_custom, set(kinds))
    return dict(zip(map(id, leaves), leaves)), {kind.__name__ for kind in custom}
