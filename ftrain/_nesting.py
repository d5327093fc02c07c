"""Keeps ftrain's own calls out of a loss that the autograd engine runs, where they would cut the graph in silence."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_inside: ContextVar[bool] = ContextVar("inside a loss under autograd", default=False)


@contextmanager
def loss_under_autograd() -> Iterator[None]:
    token = _inside.set(True)
    try:
        yield
    finally:
        _inside.reset(token)


def check_not_nested(what: str) -> None:
    if _inside.get():
        raise RuntimeError(
            f"{what} was called inside a loss that runs on the autograd engine, and no gradient would flow through it. "
            'A step inside a loss needs torch.func: give the outer step autodiff="func" to see what stands in its way.'
        )
