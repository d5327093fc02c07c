"""One slot of one group, and who else can see its memory."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._base import internals
from .._base.modes import is_transformed
from .flat_group import FlatGroup


class FlatBuffer:
    """A tensor for each leaf of a group: packed in `flat`, or loose.

    States behave as if each had its own copy of everything. Two flags let them skip the copies that nobody could tell:

    - `shared`: another state has this column too, so it is copied before it is lent or overwritten.
    - `exposed`: the user holds its tensors and may edit them, so it is copied before another state gets it, and nothing
      computed from it is kept.
    """

    def __init__(self, group: FlatGroup, data: Tensor | Sequence[Tensor], *, exposed: bool = False) -> None:
        self.group, self.shared, self.exposed = group, False, exposed
        self.flat = data if isinstance(data, Tensor) else None
        self._views: list[tuple[Tensor, Any]] = []
        if not isinstance(data, Tensor):
            self.leaves = list(data)

    @cached_property
    def leaves(self) -> list[Tensor]:
        assert self.flat is not None
        with internals.outside_transforms():
            return self.group.views(self.flat)

    @cached_property
    def chunks(self) -> tuple[Tensor, ...]:
        assert self.flat is not None
        return self.flat.split(self.group.chunk_rows)

    def copy(self) -> "FlatBuffer":
        """A column that nobody else has. Outside a transform, it is packed."""
        if is_transformed():
            return FlatBuffer(self.group, [leaf.clone() for leaf in self.leaves])
        return FlatBuffer(self.group, self.group.pack(self.leaves) if self.flat is None else self.flat.clone())

    def overwritten(self) -> "FlatBuffer":
        """The same memory, for the state that it is donated to. What was lent of it no longer counts."""
        if not self.exposed:
            return self
        assert self.flat is not None
        return FlatBuffer(self.group, self.flat)

    def expose_views(self) -> list[Tensor]:
        """The leaves, for the user. Each has a storage of its own size, so that saving one doesn't save them all."""
        self.exposed = True
        if self.flat is None or self.flat.is_meta:
            return self.leaves
        self._views = [(tensor, _place(tensor)) for tensor in map(_with_own_storage, self.leaves)]
        return [tensor for tensor, _ in self._views]

    def are_views(self, tensors: Sequence[Any]) -> bool:
        """Whether these are the tensors that were lent, still over this column's memory."""
        return bool(self._views) and all(
            tensor is exposed and _place(exposed) == place for tensor, (exposed, place) in zip(tensors, self._views)
        )


def _with_own_storage(view: Tensor) -> Tensor:
    start = view.storage_offset() * view.element_size()
    storage = view.untyped_storage()[start : start + view.nbytes]
    return torch.empty(0, dtype=view.dtype, device=view.device).set_(storage, 0, view.shape, view.stride())


def _place(tensor: Tensor) -> Any:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
