"""Keeps a loss's arguments, and the modules' plain tensor attributes, safe from the loss's in-place edits."""

import itertools
from collections.abc import Collection, Hashable

import torch
from torch import Tensor

from .._base import internals
from .._base.errors import describe
from .._base.modes import is_tracing
from .._base.tensors import address, alias, as_bytes, is_readable
from .errors import UnsupportedLossError

LARGEST_COPY, LARGEST_TRIAL_COPY = 1 << 22, 1 << 28
"""In bytes. A larger tensor, such as a whole data set, is borrowed, and backed up where the guard sees a write.

The second limit holds in a loss's first pass, and from then on if that pass wrote to such a copy.
"""


class Inputs:
    """Under torch.func the tensors are borrowed, and an edit sends the loss to autograd, which gets copies."""

    def __init__(self, for_autograd: bool, upcast_dtypes: Collection[torch.dtype], copies_large: bool) -> None:
        self.limit = LARGEST_TRIAL_COPY if copies_large else LARGEST_COPY
        self.for_autograd, self.upcast_dtypes = for_autograd, upcast_dtypes
        self.borrowed: list[Tensor] = []
        """The tensors whose memory the loss can reach."""
        self.detached: list[tuple[Tensor, Tensor]] = []
        """For each argument that requires grad: what the loss got, and the original with its graph."""
        self._backups: dict[Hashable, tuple[Tensor, Tensor]] = {}
        """Each view of borrowed memory that the loss could write to, with the values that it had before."""
        self._written: set[int] = set()
        """The addresses of the storages to which the guard has seen a write."""
        self._large_copies: list[tuple[Tensor, Tensor]] = []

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
        start = address(tensor) if self.borrowed else 0
        return bool(start) and start in map(address, self.borrowed)

    def back_up(self, tensor: Tensor) -> None:
        """Call before a write to `tensor`, so that `restore` can undo the write."""
        if self.is_borrowed(tensor):
            self.note_write(tensor)
            view = torch.func.debug_unwrap(tensor).detach()
            if (key := (view.data_ptr(), view.dtype, view.shape, view.stride())) not in self._backups:
                self._backups[key] = view, view.clone()

    def note_write(self, tensor: Tensor) -> None:
        self._written.add(address(tensor))

    def edited_a_large_copy(self) -> bool:
        return any(itertools.starmap(self.was_edited, self._large_copies))

    def was_edited(self, original: Tensor, private: Tensor) -> bool:
        """An edit through `.data` shows only in the values, which are compared where that needs no wait."""
        if internals.was_written(private):
            return True
        if self.is_borrowed(private):
            return any(
                address(view) == address(private) and _may_differ(view, old) for view, old in self._backups.values()
            )
        can_compare = is_readable(original) and is_readable(private) and original.layout == torch.strided
        return can_compare and not torch.equal(original, private) and not original.isnan().any()

    def check_for_unseen_edits(self) -> None:
        for tensor in self.borrowed if self.for_autograd else ():
            if internals.was_written(tensor) and address(tensor) not in self._written:
                raise UnsupportedLossError(
                    f"loss_fn changed {describe(tensor)} in place, in compiled code or in another thread. It is an "
                    "argument or a module's plain attribute, and too large for a step to copy. Work on a clone."
                )

    def restore(self) -> None:
        for view, old in reversed(self._backups.values()):
            if _may_differ(view, old):  # memory that NumPy only read may be mapped read-only
                view.copy_(old)

    def _private(self, tensor: Tensor) -> Tensor:
        size = tensor.numel() * tensor.itemsize
        if size <= LARGEST_COPY or type(tensor) is not Tensor or is_tracing():
            return tensor.clone()
        if size <= self.limit or tensor.layout is not torch.strided or tensor.is_nested:
            self._large_copies.append((tensor, copy := tensor.clone()))
            return copy
        self.borrowed.append(alias(tensor).data)  # with a version counter of its own
        return self.borrowed[-1].detach()


def _may_differ(view: Tensor, old: Tensor) -> bool:
    return not view.is_cpu or not torch.equal(as_bytes(view), as_bytes(old))
