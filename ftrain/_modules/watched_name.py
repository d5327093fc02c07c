"""Shows whether a module's attribute is read or assigned, without a change to the module's class."""

import inspect
import sys
import weakref
from typing import Any, Literal

from .._base import compiler_internals, internals


class WatchedName(str):
    """A key for a module's `__dict__`. Python compares it with the plain name at each use of the attribute.

    It pickles and deep-copies as the plain name. Dynamo fails on such a key, so a module's keys give way to plain
    names once dynamo looks at that module. It looks up the table of parameters first, which is watched for that.
    """

    first_use: Literal["read", "assigned"] | None = None
    assignments = 0
    """Counts those that give the attribute the object that it already has, too."""
    is_set = True
    """False for a key that stands in for an attribute that the module lacks."""
    module: "weakref.ref[Any]"

    __hash__ = str.__hash__

    @compiler_internals.never_compiled
    def __eq__(self, other: object) -> bool:
        if str.__eq__(self, other) is not True:
            return False
        if compiler_internals.is_dynamo_tracing() and (module := self.module()) is not None:
            _give_way(vars(module))
            return self.is_set
        caller = inspect.currentframe().f_back  # type: ignore[union-attr]
        is_assignment = caller is not None and caller.f_code.co_name == "__setattr__"
        self.first_use = self.first_use or ("assigned" if is_assignment else "read")
        self.assignments += is_assignment
        return self.is_set

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return str, (str(self),)


def watch(module: object, attributes: dict[str, Any], name: str) -> WatchedName:
    """Put a new `WatchedName` in place of the key `name`, which need not be in `attributes`, the module's dict."""
    for key in map(WatchedName, (internals.MODULE_TABLES[0], name)):
        key.module, key.is_set = weakref.ref(module), str(key) in attributes
        attributes[key] = attributes.pop(str(key), None)
    return key


def plain_names(attributes: dict[str, Any]) -> dict[str, Any]:
    return {sys.intern(str(name)): value for name, value in attributes.items() if getattr(name, "is_set", True)}


def _give_way(attributes: dict[str, Any]) -> None:
    """What the compiled code does with an attribute goes unseen, so it counts as read."""
    plain = plain_names(attributes)
    for key in attributes:
        if isinstance(key, WatchedName):
            key.first_use = key.first_use or "read"
    attributes.clear()
    attributes.update(plain)
