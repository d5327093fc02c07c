"""What a loss reads beside its arguments: globals, closures and attributes. A trace holds while they stay the same."""

import argparse
import array
import contextvars
import enum
import functools
import hashlib
import io
import operator
import sys
import types
import weakref
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._base import internals
from .._base.containers import attributes
from .._base.errors import is_library
from .._state.named import FIELDS
from .._state.train_state import TrainState
from .reads import Reads
from .signature import GENERATORS, of_tensor

_PLAIN = (int, float, complex, str, bytes, type(None), np.generic, slice, range, torch.dtype, torch.device)
_BOUND = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_RECORDS = (types.SimpleNamespace, argparse.Namespace)


class Guards:
    """All that can be reached now from some roots, by the names in `reads`.

    Args:
        roots: By the name to report them under.
        reads: From a rehearsal.
        bound: The ids of the modules whose weights, buffers and mode come from the state.
        ignored: Places not to look at.
    """

    def __init__(
        self, roots: Mapping[str, Any], reads: Reads, bound: Collection[int], ignored: Collection[str] = ()
    ) -> None:
        self._roots, self._reads, self._bound, self._ignored = roots, reads, bound, ignored
        self.guarded_values: dict[str, object] = {}
        """For each place, what a trace may depend on. For a tensor, that is not its values."""
        self.tensors: dict[str, Tensor] = {}
        self.objects: dict[str, Any] = {}
        """Those of other classes than Python's containers, in which there may be more than was found."""
        self.streams: list[str] = []
        """The places of the iterators and random generators."""
        self._views: list[Collection[Any]] = []
        self._getters: list[Callable[[], Any]] = []
        self._hooked: list[Tensor] = []
        self._undo: list[Callable[[], None]] = []
        self._is_opaque = False
        """Whether something can change without any object being replaced."""

        pending, first = deque(roots.items()), dict[int, tuple[str, Any]]()
        pending += [self._entry(name, own) for (_, name), own in reads.globals.items() if name in own]
        flags = [(name, own) for (_, name), own in reads.flags.items() if isinstance(own.get(name, ...), _PLAIN)]
        pending += [self._entry(*flag) for flag in flags]
        while pending:
            place, value = pending.popleft()
            while place in self.guarded_values:  # the same name in another file
                place += "'"
            if place in ignored:
                self.guarded_values[place] = None
            elif isinstance(value, _PLAIN):
                self.guarded_values[place] = type(value), repr(value)
            elif first.setdefault(id(value), (place, value))[0] != place:
                self.guarded_values[place] = first[id(value)][0]
            else:
                self.guarded_values[place] = type(value)
                pending.extend(self._inside(place, value))
        self._empty = [view for view in self._views if not view]  # such as most tables of hooks
        self._views = [view for view in self._views if view]
        self._held = self._objects()

    def again(self, ignored: Collection[str] = ()) -> "Guards":
        return Guards(self._roots, self._reads, self._bound, {*self._ignored, *ignored})

    def is_current(self) -> bool:
        """A quick test that may err towards False: whether each place still holds the very same object."""
        if self._is_opaque or any(self._empty):
            return False
        now = self._objects()
        return len(now) == len(self._held) and all(map(operator.is_, now, self._held))

    def changes(self, other: "Guards") -> list[str]:
        """The outermost places that both have, with different facts."""
        return [place for place, fact in self.guarded_values.items() if other.guarded_values.get(place, fact) != fact]

    def replaced(self, other: "Guards") -> list[str]:
        """The places at which `other` has a tensor that this one doesn't."""
        return [place for place, tensor in other.tensors.items() if self.tensors.get(place) is not tensor]

    def successors(self, other: "Guards") -> list[str]:
        """Likewise for any tensor or object."""
        return self.replaced(other) + [at for at, own in other.objects.items() if self.objects.get(at) is not own]

    def restore(self) -> None:
        """Put back what each place held."""
        for undo in self._undo:
            undo()

    def _objects(self) -> list[Any]:
        return [
            *chain.from_iterable(self._views),
            *map(operator.call, self._getters),
            *chain.from_iterable(map(internals.gradient_hooks, self._hooked)),
        ]

    def _inside(self, place: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, Tensor):
            self.tensors[place] = plain = torch.func.debug_unwrap(value)  # a rehearsal may have left it wrapped
            self.guarded_values[place] = of_tensor(plain)
            yield from self._named(place, vars(value))
        elif isinstance(value, np.ndarray | array.array | bytearray):
            data = np.asarray(value)
            self.guarded_values[place] = data.shape, data.dtype, hashlib.blake2b(data.tobytes()).digest()
            self._is_opaque = True
        elif isinstance(value, (*GENERATORS, Iterator)) and not isinstance(value, io.IOBase):
            self.streams.append(place)
        elif isinstance(value, types.FunctionType):
            yield from self._inside_function(place, value)
        elif isinstance(value, functools.partial):
            yield from ((place, value.func), (f"{place}.args", value.args), (f"{place}.keywords", value.keywords))
        elif isinstance(value, _BOUND):
            yield f"{place}.__func__", getattr(value, "__func__", value.__name__)
            yield f"{place}.__self__", value.__self__
        elif isinstance(value, dict | types.MappingProxyType | list | tuple | deque | set | frozenset):
            yield from self._inside_container(place, value)
        elif isinstance(value, UserDict | UserList | ChainMap):
            yield f"{place}.data", self._got(lambda: value.maps if isinstance(value, ChainMap) else value.data)
            yield from self._inside_object(place, value)
        elif isinstance(value, type | types.ModuleType):
            self.guarded_values[place] = value
            if self._is_users(value):
                yield from self._named(place, vars(value))
                yield from ((f"{place}.__base__", base) for base in getattr(value, "__bases__", ()))
        elif isinstance(value, property | staticmethod | classmethod):
            yield place, value.fget if isinstance(value, property) else value.__func__
        elif isinstance(value, weakref.ref | contextvars.ContextVar):
            yield f"{place}()", self._got(value if callable(value) else lambda: value.get(None))
        elif isinstance(value, TrainState):
            with suppress(RuntimeError):  # it is spent, so the loss has not read it, or will raise
                for field in (field for field in FIELDS if field in self._reads.names):
                    yield f"{place}.{field}", getattr(value, field)
        else:
            yield from self._inside_object(place, value)

    def _inside_container(self, place: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, Mapping):
            self.guarded_values[place] = type(value), *value
            self._views += [value.keys(), value.values()]
            yield from ((f"{place}[{key!r}]", item) for key, item in value.items())
        else:
            self.guarded_values[place] = type(value), len(value)
            self._views.append(value)
            yield from ((f"{place}[{k}]", item) for k, item in enumerate(value))
        if isinstance(value, dict | list | deque):
            self._undo.append(functools.partial(_refill, value, dict(value) if isinstance(value, dict) else [*value]))
        if hasattr(value, "__dict__"):
            yield from self._named(place, vars(value))

    def _inside_function(self, place: str, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        self.guarded_values[place] = code = self._got(
            lambda: function.__code__
        )  # which a notebook's autoreload replaces
        yield f"{place}.__defaults__", self._got(lambda: function.__defaults__)
        yield f"{place}.keywords", function.__kwdefaults__
        yield from self._named(place, vars(function))
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            if name in self._reads.names or is_library(code.co_filename):
                self._undo.append(functools.partial(setattr, cell, "cell_contents", _contents(cell)))
                yield name, self._got(functools.partial(_contents, cell))

    def _inside_object(self, place: str, value: Any) -> Iterator[tuple[str, Any]]:
        kind, self.objects[place] = type(value), value
        own = vars(value) if hasattr(value, "__dict__") and not hasattr(value, "__slots__") else attributes(value)
        self._is_opaque |= bool(own) and own is not getattr(value, "__dict__", None)
        is_standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names and not self._is_users(kind)
        is_sealed = is_standard and not isinstance(value, (*_RECORDS, UserDict, UserList, ChainMap))
        if is_sealed or isinstance(value, enum.Enum) or not (own or hasattr(value, "__dict__")):
            self.guarded_values[place] = kind, id(value)  # the code that reads it leaves no names
        if self._is_users(kind):
            yield kind.__name__, kind
        if isinstance(value, nn.Module):
            yield from ((f"{place}.{name}", child) for name, child in internals.child_table(value).items())
        if id(value) in self._bound:
            for name, param in internals.parameter_table(value).items():
                yield from self._on_parameter(f"{place}.{name}", param) if param is not None else ()
        if kind.__module__.startswith("ftrain.schedules"):  # it may wrap one of the user's
            yield from ((f"{place}.{name}", item) for name, item in own.items())
        else:
            yield from self._named(
                place, own, ("training", *internals.MODULE_TABLES) if id(value) in self._bound else ()
            )

    def _on_parameter(self, place: str, param: Tensor) -> Iterator[tuple[str, Any]]:
        """Its values come from the state, but its hooks and attributes from the module."""
        self._hooked.append(param)
        self.guarded_values[place] = len(hooks := internals.gradient_hooks(param))
        yield from ((f"{place}.hooks[{k}]", hook) for k, hook in enumerate(hooks))
        yield from self._named(place, vars(param))

    def _named(self, place: str, namespace: Mapping[str, Any], but: Collection[str] = ()) -> Iterator[tuple[str, Any]]:
        def may_be_read(name: str, value: Any) -> bool:
            is_setting = isinstance(value, (*_PLAIN, Tensor, tuple, enum.Enum)) and not name.startswith("_")
            return name in self._reads.names or (self._reads.computes_names and is_setting)

        named = {name: value for name, value in namespace.items() if may_be_read(name, value) and name not in but}
        self.guarded_values[place] = self.guarded_values[place], *named
        self._views += [namespace.keys(), namespace.values()]
        if isinstance(namespace, dict):
            self._undo.append(functools.partial(namespace.update, named))
        yield from ((f"{place}.{name}", value) for name, value in named.items())

    def _entry(self, name: str, namespace: dict[str, Any]) -> tuple[str, Any]:
        self._undo.append(functools.partial(namespace.__setitem__, name, namespace[name]))
        return name, self._got(functools.partial(namespace.get, name))

    def _got(self, getter: Callable[[], Any]) -> Any:
        self._getters.append(getter)
        return getter()

    def _is_users(self, owner: type | types.ModuleType) -> bool:
        module = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
        return self._reads.is_users(getattr(module, "__dict__", {}))


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _refill(container: Any, items: Any) -> None:
    """It writes only what has changed, since a subclass may be read-only."""
    if isinstance(container, dict):
        for key in container.keys() - items.keys():
            del container[key]
        for key, item in items.items():
            if container.get(key, items) is not item:
                container[key] = item
    elif len(container) != len(items) or any(map(operator.is_not, container, items)):
        container.clear()
        container.extend(items)
