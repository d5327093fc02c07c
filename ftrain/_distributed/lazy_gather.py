"""A sharded weight that is all-gathered lazily, by whichever operator needs it in the forward or backward pass."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import tree
from .._base import internals
from .._grad.errors import UnsupportedLossError


class LazyGatheredTensor(internals.Wrapper):
    """A tensor subclass with a shape and no storage. Autograd saves it, or a view of it, instead of the full weight."""

    meta_tensor: Tensor
    fetch: Callable[[], Tensor]
    path: str

    @staticmethod
    def of(meta: Tensor, device: torch.device, fetch: Callable[[], Tensor], path: str) -> "LazyGatheredTensor":
        """`fetch` returns the full tensor. `meta` is a meta tensor with the same shape, strides and dtype."""
        _hide_from_compilers()
        lazy = internals.wrapper(LazyGatheredTensor, meta, device)
        lazy.meta_tensor, lazy.fetch, lazy.path = meta, fetch, path
        return lazy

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
        if (
            func.is_view
            and isinstance(args[0], LazyGatheredTensor)
            and not any(isinstance(arg, Tensor) for arg in args[1:])
        ):
            return args[0]._lazy_view(lambda base: func(base, *args[1:], **kwargs))
        for target in tree.leaves(internals.written_arguments(func, args, kwargs)):
            if isinstance(target, LazyGatheredTensor):
                raise UnsupportedLossError(
                    f"loss_fn tried to change the weight {target.path!r} in place, by {func.__name__}. A step changes "
                    "weights only through its optimizer. Work on a clone, or make it a buffer."
                )
        return func(*map(materialize, args), **{name: materialize(value) for name, value in kwargs.items()})

    def _lazy_view(self, view: Callable[[Tensor], Any]) -> Any:
        fetch, device, meta_views = self.fetch, self.device, view(self.meta_tensor)
        if isinstance(meta_views, Tensor):
            return LazyGatheredTensor.of(meta_views, device, lambda: view(fetch()), self.path)
        return [
            LazyGatheredTensor.of(meta, device, lambda k=k: view(fetch())[k], self.path)  # type: ignore[misc]
            for k, meta in enumerate(meta_views)
        ]


@cache
def _hide_from_compilers() -> None:
    """Disable dynamo in `__torch_dispatch__`, or under a compiled model it would trace the collectives.

    This is not a decorator, because `torch.compiler.disable` imports dynamo.
    """
    dispatch = torch.compiler.disable(vars(LazyGatheredTensor)["__torch_dispatch__"].__func__)
    LazyGatheredTensor.__torch_dispatch__ = classmethod(dispatch)  # type: ignore[assignment, method-assign]


def materialize(value: Any) -> Any:
    """Replace a `LazyGatheredTensor`, or each one in nested lists and tuples, with its full tensor."""
    if isinstance(value, LazyGatheredTensor):
        return value.fetch()
    return type(value)(map(materialize, value)) if type(value) in (list, tuple) else value
