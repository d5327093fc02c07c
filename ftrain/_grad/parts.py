"""The parts of a `Microbatches`, drawn from their source as late as possible."""

import dis
import operator
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from .._base.interrupts import interruptible

_END: Any = object()


class _Latest(threading.local):
    parts: "Parts | None" = None
    """The last parts that this thread made, while some of them are still to be drawn."""


_latest = _Latest()


class Parts:
    """The first part is drawn at once, so that an empty source is an error where the user can see it.

    Several objects may draw from one iterator, as with `islice`. So making one draws the rest of the one before.
    """

    def __init__(self, source: Iterable[Any], check: Callable[[Any], None]) -> None:
        self._check, self._drawn, self._has_dropped = check, deque[Any](), False
        self.expected = operator.length_hint(source)
        """How many parts the source says that it has, or 0."""
        self.is_temporary = False
        """Whether only the running step holds the `Microbatches`, so that a used part can be freed."""
        if not isinstance(source, Collection) and (earlier := _latest.parts):
            _latest.parts = None
            earlier._draw_all()
        self._source: Iterator[Any] | None = iter(source)
        if not self._draw():
            raise ValueError("Microbatches needs at least one batch.")
        if isinstance(source, Collection):
            self._draw_all()
        else:
            _latest.parts = self

    @property
    def is_pending(self) -> bool:
        return self._source is not None

    def all(self) -> tuple[Any, ...]:
        self._check_whole()
        self._draw_all()
        return tuple(self._drawn)

    def stream(self) -> Iterator[Any]:
        """Each part in turn. The next is drawn only when it is asked for."""
        self._check_whole()
        position = 0
        while position < len(self._drawn) or self._draw():
            self._has_dropped = self.is_temporary
            yield self._drawn.popleft() if self.is_temporary else self._drawn[position]
            position += not self.is_temporary

    def _draw_all(self) -> None:
        while self._draw():
            pass

    def _draw(self) -> bool:
        if self._source is None:
            return False
        source, self._source, had_dropped, self._has_dropped = self._source, None, self._has_dropped, True
        try:  # if the source raises an error, the parts so far must not pass for the whole batch
            if (part := interruptible(next, source, _END)) is not _END:
                self._check(part)
                self._drawn.append(part)
                self._source = source
            self._has_dropped = had_dropped
            return part is not _END
        finally:
            if self._source is None and _latest.parts is self:
                _latest.parts = None

    def _check_whole(self) -> None:
        if self._has_dropped:
            raise RuntimeError(
                "These Microbatches come from an iterator that has failed or has been used up. To use them again, make "
                "them from a list."
            )


def temporaries(args: Sequence[Any], positions: Iterable[int]) -> list[int]:
    """From an object's `__call__(self, state, *args)`: where the caller has no name for an argument."""
    caller = sys._getframe(1).f_back
    if caller is None or dis.opname[caller.f_code.co_code[caller.f_lasti]] == "CALL_FUNCTION_EX":
        return []  # the caller may hold a tuple of the arguments
    return [k for k in positions if _TEMPORARY is not None and sys.getrefcount(args[k]) == _TEMPORARY]


class _Probe:
    def __call__(self, state: Any, *args: Any, **kwargs: Any) -> int:
        return sys.getrefcount(args[0])


def _references_of_a_temporary() -> int | None:
    """None on an interpreter where a named argument has no more, as one that borrows references to locals."""
    probe, named = _Probe(), object()
    return count if (count := probe(None, object())) < probe(None, named) else None


_TEMPORARY = _references_of_a_temporary()
