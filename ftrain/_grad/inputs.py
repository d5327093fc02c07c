"""Keeps a loss's arguments, and the modules' plain tensor attributes, safe from the loss's in-place edits."""

from collections.abc import Collection

import torch
from torch import Tensor

from .._base import internals
from .._base.errors import describe
from .._base.modes import is_tracing
from .._base.tensors import address, alias, is_readable
from .errors import UnsupportedLossError

LARGEST_COPY = 1 << 22
"""In bytes. A larger tensor, such as a whole data set, is copied only if the loss is about to write to it."""


class Inputs:
    """Under torch.func the tensors are borrowed, and an edit sends the loss to autograd, which gets copies."""

    def __init__(self, for_autograd: bool, upcast_dtypes: Collection[torch.dtype]) -> None:
        self.for_autograd, self.upcast_dtypes = for_autograd, upcast_dtypes
        self.borrowed: list[Tensor] = []
        """The tensors whose memory the loss can reach."""
        self.detached: list[tuple[Tensor, Tensor]] = []
        """For each argument that requires grad: what the loss got, and the original with its graph."""
        self._backups: dict[int, Tensor] = {}
        """By position in `borrowed`, the values that a tensor had before the loss wrote to it."""

    def argument(self, tensor: Tensor) -> Tensor:
        if not self.for_autograd:
            self.borrowed.append(tensor)
            return alias(tensor).float() if tensor.dtype in self.upcast_dtypes else alias(tensor)
        if not tensor.requires_grad:
            return tensor.float() if tensor.dtype in self.upcast_dtypes else self._private(tensor)
        plain = tensor.detach()
        private = (plain.float() if tensor.dtype in self.upcast_dtypes else self._private(plain)).requires_grad_()
        if not tensor.is_inference():
            self.detached.append((private, tensor))
        return private

    def attribute(self, tensor: Tensor) -> Tensor:
        if self.for_autograd and not tensor.requires_grad:
            return self._private(tensor)
        if not self.for_autograd:
            self.borrowed.append(tensor)
        return alias(tensor) if tensor.is_inference() else tensor  # a cache that an evaluation left behind

    @property
    def has_backups(self) -> bool:
        return bool(self._backups)

    def is_borrowed(self, tensor: Tensor) -> bool:
        return bool(self._sharing(tensor))

    def back_up(self, tensor: Tensor) -> None:
        """Call before a write to `tensor`, so that `restore` can undo the write."""
        for k in self._sharing(tensor):
            if k not in self._backups:
                self._backups[k] = self.borrowed[k].clone()

    def was_edited(self, original: Tensor, private: Tensor) -> bool:
        """An edit through `.data` shows only in the values, which are compared where that needs no wait."""
        if internals.was_written(private):
            return True
        if shared := self._sharing(private):
            return not self._backups.keys().isdisjoint(shared)
        can_compare = is_readable(original) and is_readable(private) and original.layout == torch.strided
        return can_compare and not torch.equal(original, private) and not original.isnan().any()

    def check_for_unseen_edits(self) -> None:
        for k, tensor in enumerate(self.borrowed) if self.for_autograd else ():
            if internals.was_written(tensor) and k not in self._backups:
                raise UnsupportedLossError(
                    f"loss_fn changed {describe(tensor)} in place, in compiled code or in another thread. It is an "
                    "argument or a module's plain attribute, and too large for a step to copy. Work on a clone."
                )

    def restore(self) -> None:
        for k in reversed(self._backups):
            self.borrowed[k].copy_(self._backups[k])

    def _private(self, tensor: Tensor) -> Tensor:
        is_large = tensor.numel() * tensor.itemsize > LARGEST_COPY and type(tensor) is Tensor and not is_tracing()
        if not is_large or tensor.layout is not torch.strided or tensor.is_nested or not tensor.is_contiguous():
            return tensor.clone()
        self.borrowed.append(alias(tensor).data)  # with a version counter of its own
        return self.borrowed[-1].detach()

    def _sharing(self, tensor: Tensor) -> list[int]:
        """The positions of the borrowed tensors that are in the same storage as `tensor`."""
        start = address(tensor) if self.borrowed else 0
        return [k for k, other in enumerate(self.borrowed) if address(other) == start] if start else []
