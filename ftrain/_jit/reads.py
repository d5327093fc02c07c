"""The names that the code of a rehearsal mentions. Whatever has none of them can't have mattered."""

import dis
import gc
import importlib.util
import os
import random
import re
import sys
import sysconfig
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .._base.errors import is_library
from .._base.interrupts import interruptible

_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
"""By name, since an environment may see the packages of the system, of the user, or of another environment."""
_STANDARD = sysconfig.get_path("stdlib")
_MODELLING = tuple(part.__path__[0] for part in (torch.nn, torch.distributions, torch.optim))
"""The parts of torch whose objects a loss may close over."""
_ENTROPY = {own.__code__ for own in (random.Random.__init__, random.SystemRandom.getrandbits)}
"""What runs when a new generator is made. NumPy seeds its own through the second."""
_WHOLESALE = {"vars", "asdict", "astuple", "attrgetter", "globals", "eval"}


class Reads:
    def __init__(self) -> None:
        self.names: set[str] = set()
        self.globals: dict[tuple[int, str], dict[str, Any]] = {}
        """The namespace of each global that the user's code loads, and of each module that it imports as it runs."""
        self.flags: dict[tuple[int, str], dict[str, Any]] = {}
        """Likewise for a model library's code, whose globals count only where they are plain values."""
        self.computes_names = False
        """Whether the user's code reaches attributes by names that it doesn't spell out."""
        self.generators: list[str] = []
        """The lines at which it made a random generator."""
        self._packages: set[str] = set()
        """Those of the losses, which are the user's even where they are installed."""
        self._seen: dict[int, types.CodeType] = {}
        self._import: types.FrameType | None = None
        """Under way. What a first import runs, such as all of torch's compiler, is no part of the loss."""

    @contextmanager
    def recording(self) -> Iterator[None]:
        before = sys.getprofile()
        if before is not None and not callable(before):  # a profiler written in C can't be put back
            before = None
        collects = gc.isenabled()
        gc.disable()  # the collector's callbacks and finalizers would pass for code of the loss
        sys.setprofile(self._notice)
        try:
            yield
        finally:
            sys.setprofile(before)
            if collects:
                gc.enable()

    def is_users(self, namespace: dict[str, Any]) -> bool:
        """Whether the module with these globals is the user's own."""
        package, file = _package(namespace), namespace.get("__file__") or ""
        if is_library(file) or (package in sys.stdlib_module_names and not (file and is_applied(file))):
            return False
        return package in self._packages or not is_installed(file)

    def _notice(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if event == "return" and frame is self._import:
            self._import = None
        if event != "call" or self._import:
            return
        code, caller = frame.f_code, frame.f_back
        if code.co_filename.startswith("<frozen importlib"):
            self._import = frame
        if code.co_filename == random.__file__ and code in _ENTROPY and caller and self.is_users(caller.f_globals):
            self.generators.append(f"{caller.f_code.co_filename}:{caller.f_lineno}")
        if id(code) in self._seen:
            return
        self._seen[id(code)] = code
        if is_applied(code.co_filename):
            if caller and caller.f_code is interruptible.__code__:
                self._packages.add(_package(frame.f_globals))
            self._note_globals(list(dis.get_instructions(code)), frame.f_globals)
        elif not code.co_filename.startswith(_MODELLING):
            return
        self.names.update(code.co_names, code.co_freevars, _strings(code.co_consts))

    def _note_globals(self, instructions: list[dis.Instruction], namespace: dict[str, Any]) -> None:
        """`co_names` won't do: it has the attributes too, and `output.loss` says nothing of a global `loss`."""
        is_users = self.is_users(namespace)
        for k, (operation, name) in enumerate((own.opname, own.argval) for own in instructions):
            if operation in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"):
                (self.globals if is_users else self.flags)[id(namespace), name] = namespace
                if is_users and (name in _WHOLESALE or (name == "getattr" and not _is_literal(instructions[k + 1 :]))):
                    self.computes_names = True
            elif is_users and operation == "LOAD_ATTR" and name in ("__dict__", *_WHOLESALE - {"eval"}):
                self.computes_names = True
            elif is_users and operation == "IMPORT_NAME":
                level, package = instructions[k - 2].argval, namespace.get("__package__")
                if package and isinstance(level, int):
                    name = importlib.util.resolve_name("." * level + name, package)
                self.globals[id(sys.modules), name] = sys.modules


def is_applied(file: str) -> bool:
    """Whether a source file is the user's or a model library's: not Python's, torch's or ftrain's."""
    is_standard = file.startswith((_STANDARD, "<frozen")) and not is_installed(file)
    return not is_standard and not is_library(file)


def is_installed(file: str) -> bool:
    return any(folder in file for folder in _INSTALLED)


def _package(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def _strings(constants: Any) -> Iterator[str]:
    for value in constants:
        if isinstance(value, str):
            yield value
        elif isinstance(value, tuple | frozenset):
            yield from _strings(value)


def _is_literal(rest: list[dis.Instruction]) -> bool:
    """Whether the arguments that this code begins with are like `config.model, "name"`, with or without a default."""
    operations = " ".join(own.opname for own in rest[:12])
    return bool(
        re.match(r"LOAD_(FAST|FAST_BORROW|DEREF|GLOBAL)( LOAD_ATTR)* LOAD_CONST( LOAD_\w+)* (PRE)?CALL", operations)
    )
