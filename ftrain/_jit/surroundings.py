"""What a loss reads beside its arguments: globals, closures and attributes. A trace holds while they stay the same."""

import functools
import hashlib
import operator
import random
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import _torch
from .._messages import is_library
from .._tensors import attributes
from .signature import of_tensor

_INSTALLED = tuple({sysconfig.get_path(kind) for kind in ("purelib", "platlib")})
_STANDARD, _LAYERS = sysconfig.get_path("stdlib"), str(Path(nn.__file__).parent)
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_PLAIN = (int, float, complex, str, bytes, type(None), np.generic, slice, range, torch.dtype, torch.device)


class Reads:
    """The names that the code of a rehearsal mentions. Whatever has none of them can't have mattered."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.globals: dict[tuple[int, str], dict[str, Any]] = {}
        """The namespace of each global that the user's own code mentions."""
        self.iterates = False
        self._codes: set[types.CodeType] = set()

    @contextmanager
    def recording(self) -> Iterator[None]:
        before = sys.getprofile()
        if before is not None and not callable(before):  # a profiler written in C can't be put back
            before = None
        sys.setprofile(self._notice)
        try:
            yield
        finally:
            sys.setprofile(before)

    def _notice(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if event != "call" or (code := frame.f_code) in self._codes:
            return
        self._codes.add(code)
        file = code.co_filename
        if not is_applied(file) and not file.startswith(_LAYERS):
            return
        self.names.update(code.co_names, (value for value in code.co_consts if isinstance(value, str)))
        self.names.update(code.co_freevars)
        if not file.startswith(_INSTALLED):
            self.globals |= {(id(frame.f_globals), name): frame.f_globals for name in code.co_names}
            self.iterates |= "next" in code.co_names or "__next__" in code.co_names


class Surroundings:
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
        self.facts: dict[str, Hashable] = {}
        """For each place, what a trace may depend on. For a tensor, that is not its values."""
        self.tensors: dict[str, Tensor] = {}
        self.streams: list[str] = []
        """The places of the iterators and random generators."""
        self._views: list[Collection[Any]] = []
        self._entries: list[tuple[Mapping[str, Any], str]] = []
        self._cells: list[types.CellType] = []
        self._is_opaque = False
        """Whether something can change without any object being replaced."""

        pending, first = deque(roots.items()), dict[int, tuple[str, Any]]()
        for (_, name), namespace in reads.globals.items():
            pending.extend(self._entry(name, namespace, name))
        while pending:
            place, value = pending.popleft()
            while place in self.facts:  # the same name in another file
                place += "'"
            if place in ignored:
                self.facts[place] = None
            elif isinstance(value, _PLAIN):
                self.facts[place] = type(value), repr(value)
            elif first.setdefault(id(value), (place, value))[0] != place:
                self.facts[place] = first[id(value)][0]
            else:
                self.facts[place] = type(value)
                pending.extend(self._inside(place, value))
        self._held = self._objects()

    def again(self, ignored: Collection[str] = ()) -> "Surroundings":
        return Surroundings(self._roots, self._reads, self._bound, {*self._ignored, *ignored})

    def is_current(self) -> bool:
        """A quick test that may err towards False: whether each place still holds the very same object."""
        now = self._objects()
        return not self._is_opaque and len(now) == len(self._held) and all(map(operator.is_, now, self._held))

    def changes(self, other: "Surroundings") -> list[str]:
        """The outermost places that both have, with different facts."""
        return [place for place, fact in self.facts.items() if other.facts.get(place, fact) != fact]

    def _objects(self) -> list[Any]:
        return [
            *chain.from_iterable(self._views),
            *[namespace.get(name) for namespace, name in self._entries],
            *map(_contents, self._cells),
        ]

    def _inside(self, place: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, Tensor):
            self.tensors[place] = value
            self.facts[place] = of_tensor(value) if value.layout == torch.strided else id(value)
        elif isinstance(value, np.ndarray):
            self.facts[place] = value.shape, value.dtype, hashlib.blake2b(value.tobytes()).digest()
            self._is_opaque = True
        elif isinstance(value, _GENERATORS) or (isinstance(value, Iterator) and self._reads.iterates):
            self.streams.append(place)
        elif isinstance(value, types.FunctionType):
            yield from self._inside_function(place, value)
        elif isinstance(value, functools.partial):
            yield from ((place, value.func), (f"{place}.args", value.args), (f"{place}.keywords", value.keywords))
        elif isinstance(value, types.MethodType):
            yield from ((f"{place}.__func__", value.__func__), (f"{place}.__self__", value.__self__))
        elif isinstance(value, dict):
            self.facts[place] = type(value), *value
            self._views += [value.keys(), value.values()]
            yield from ((f"{place}[{key!r}]", item) for key, item in value.items())
        elif isinstance(value, list | tuple | deque | set | frozenset):
            self.facts[place] = type(value), len(value)
            self._views.append(value)
            yield from ((f"{place}[{k}]", item) for k, item in enumerate(value))
        elif isinstance(value, type | types.ModuleType):
            self.facts[place] = value
            if _is_users(value):
                yield from self._named(place, vars(value))
                yield from ((f"{place}.__base__", base) for base in getattr(value, "__bases__", ()))
        elif isinstance(value, property | staticmethod | classmethod):
            yield place, value.fget if isinstance(value, property) else value.__func__
        else:
            yield from self._inside_object(place, value)

    def _inside_function(self, place: str, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        self.facts[place] = code = function.__code__
        yield from ((f"{place}.__defaults__", function.__defaults__), (f"{place}.keywords", function.__kwdefaults__))
        yield from self._named(place, vars(function))
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            if name in self._reads.names or is_library(code.co_filename):
                self._cells.append(cell)
                yield name, _contents(cell)

    def _inside_object(self, place: str, value: Any) -> Iterator[tuple[str, Any]]:
        own = vars(value) if hasattr(value, "__dict__") and not hasattr(value, "__slots__") else attributes(value)
        self._is_opaque |= bool(own) and own is not getattr(value, "__dict__", None)
        if not own and not hasattr(value, "__dict__"):
            self.facts[place] = type(value), id(value)
        if _is_users(type(value)):
            yield type(value).__name__, type(value)
        if isinstance(value, nn.Module):
            yield from ((f"{place}.{name}", child) for name, child in _torch.own_children(value).items())
        if type(value).__module__.startswith("ftrain.schedules"):  # it may wrap one of the user's
            yield from ((f"{place}.{name}", item) for name, item in own.items())
        else:
            yield from self._named(place, own, ("training", *_torch.MODULE_TABLES) if id(value) in self._bound else ())

    def _named(self, place: str, namespace: Mapping[str, Any], but: Collection[str] = ()) -> Iterator[tuple[str, Any]]:
        names = [name for name in namespace if name in self._reads.names and name not in but]
        self.facts[place] = self.facts[place], *names
        self._views += [namespace.keys(), namespace.values()]
        yield from ((f"{place}.{name}", namespace[name]) for name in names)

    def _entry(self, place: str, namespace: Mapping[str, Any], name: str) -> Iterator[tuple[str, Any]]:
        if name in namespace:
            self._entries.append((namespace, name))
            yield place, namespace[name]


def is_applied(file: str) -> bool:
    """Whether a source file is the user's or a model library's: not Python's, torch's or ftrain's."""
    is_standard = file.startswith((_STANDARD, "<frozen")) and not file.startswith(_INSTALLED)
    return not is_standard and not is_library(file)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _is_users(owner: type | types.ModuleType) -> bool:
    module = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
    name, file = getattr(module, "__name__", ""), getattr(module, "__file__", None) or ""
    is_standard = name.partition(".")[0] in sys.stdlib_module_names
    return not is_standard and not file.startswith(_INSTALLED) and not is_library(file)
