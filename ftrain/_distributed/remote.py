"""A weight that is spread over the ranks, and is fetched by whichever operator needs it, forward or backward."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import tree
from .._base import internals
from .._grad.guard import UnsupportedLossError


class Remote(internals.Wrapper):
    """It has a shape and no memory. Autograd saves it, or a view of it, in place of the values."""

    outline: Tensor
    fetch: Callable[[], Tensor]
    path: str

    @staticmethod
    def of(outline: Tensor, device: torch.device, fetch: Callable[[], Tensor], path: str) -> "Remote":
        """`outline` is a tensor on the meta device, laid out as what `fetch` gives."""
        _hide_from_compilers()
        remote = internals.wrapper(Remote, outline, device)
        remote.outline, remote.fetch, remote.path = outline, fetch, path
        return remote

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return f"<{self.path}, sharded, of shape {tuple(self.shape)}>"

    def tolist(self) -> Any:
        return self._values().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._values().numpy(force=force)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._values().requires_grad_(self.requires_grad)

    def _values(self) -> Tensor:
        return self.detach().clone()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.is_view and isinstance(args[0], Remote) and not any(isinstance(arg, Tensor) for arg in args[1:]):
            return args[0]._viewed(lambda base: func(base, *args[1:], **kwargs))
        for target in tree.leaves(internals.written_arguments(func, args, kwargs)):
            if isinstance(target, Remote):
                raise UnsupportedLossError(
                    f"loss_fn tried to change the weight {target.path!r} in place, by {func.__name__}. A step changes "
                    "weights only through its optimizer. Work on a clone, or make it a buffer."
                )
        return func(*map(fetched, args), **{name: fetched(value) for name, value in kwargs.items()})

    def _viewed(self, view: Callable[[Tensor], Any]) -> Any:
        fetch, device, outlines = self.fetch, self.device, view(self.outline)
        if isinstance(outlines, Tensor):
            return Remote.of(outlines, device, lambda: view(fetch()), self.path)
        return [Remote.of(own, device, lambda k=k: view(fetch())[k], self.path) for k, own in enumerate(outlines)]  # type: ignore[misc]


@cache
def _hide_from_compilers() -> None:
    """Under a compiled model, dynamo would trace the collectives. Not a decorator, since that imports dynamo."""
    dispatch = torch.compiler.disable(vars(Remote)["__torch_dispatch__"].__func__)
    Remote.__torch_dispatch__ = classmethod(dispatch)  # type: ignore[assignment, method-assign]


def fetched(value: Any) -> Any:
    if isinstance(value, Remote):
        return value.fetch()
    return type(value)(map(fetched, value)) if type(value) in (list, tuple) else value
