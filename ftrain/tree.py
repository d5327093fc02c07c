"""optree's functions in the namespace `"ftrain"`, where a state is a node and dicts keep their insertion order.

>>> tree.map(lambda x: 2 * x, {"b": 1, "a": (2, 3)})
{'b': 2, 'a': (4, 6)}
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import optree

__all__ = [
    "flatten",
    "flatten_with_path",
    "leaves",
    "map",
    "map_with_path",
    "paths",
    "reduce",
    "register_node",
    "structure",
    "unflatten",
]

_NAMESPACE = "ftrain"

# optree offers the order only as a context. It concerns this namespace alone, and is never left.
_insertion_order = contextlib.ExitStack()
_insertion_order.enter_context(optree.dict_insertion_ordered(True, namespace=_NAMESPACE))


def _in_namespace(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.update_wrapper(functools.partial(function, namespace=_NAMESPACE), function, ["__doc__"], [])


flatten = _in_namespace(optree.tree_flatten)
flatten_with_path = _in_namespace(optree.tree_flatten_with_path)
leaves = _in_namespace(optree.tree_leaves)
map = _in_namespace(optree.tree_map)
map_with_path = _in_namespace(optree.tree_map_with_path)
paths = _in_namespace(optree.tree_paths)
reduce = _in_namespace(optree.tree_reduce)
register_node = _in_namespace(optree.register_pytree_node)
structure = _in_namespace(optree.tree_structure)
unflatten: Callable[..., Any] = optree.tree_unflatten
