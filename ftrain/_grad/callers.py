"""Reads from the caller's frame what will become of a `Microbatches`, which decides how long its parts must live."""

import dis
import sys
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

_COLLECTING = ("LIST_APPEND", "MAP_ADD", "SET_ADD", "YIELD_VALUE", "BUILD_", "STORE_ATTR", "STORE_SUBSCR")


def is_collected(caller: FrameType) -> bool:
    """Whether the result of the call that `caller` is making goes into a container, or is yielded."""
    following = (dis.opname[code] for code in caller.f_code.co_code[caller.f_lasti + 2 :: 2])
    return next((name for name in following if name not in ("CACHE", "CALL")), "").startswith(_COLLECTING)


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
