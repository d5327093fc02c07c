"""optree's functions in the namespace `"ftrain"`, where a state is a node and dicts keep their insertion order.

>>> tree.map(lambda x: 2 * x, {"b": 1, "a": (2, 3)})
{'b': 2, 'a': (4, 6)}
"""

import contextlib
import functools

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

flatten = functools.partial(optree.tree_flatten, namespace=_NAMESPACE)
flatten_with_path = functools.partial(optree.tree_flatten_with_path, namespace=_NAMESPACE)
leaves = functools.partial(optree.tree_leaves, namespace=_NAMESPACE)
map = functools.partial(optree.tree_map, namespace=_NAMESPACE)
map_with_path = functools.partial(optree.tree_map_with_path, namespace=_NAMESPACE)
paths = functools.partial(optree.tree_paths, namespace=_NAMESPACE)
reduce = functools.partial(optree.tree_reduce, namespace=_NAMESPACE)
register_node = functools.partial(optree.register_pytree_node, namespace=_NAMESPACE)
structure = functools.partial(optree.tree_structure, namespace=_NAMESPACE)
unflatten = optree.tree_unflatten
