"""Finds the two kinds of tensor that depend on the weights, and that torch.func takes for constants.

One kind was computed in another thread, since a transform is thread-local. The other was computed from the original
tensors that `init` was given. Both show in plain autograd beneath the transform: `vjp` runs under `no_grad`, so the
calling thread records nothing there, and each tensor that it tracks is marked `requires_grad`, so another thread does.
"""

import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .._base import internals
from .._base.graph import leaves_beneath
from .._base.tensors import real
from .errors import NeedsAutograd


class UntrackedGraphs:
    """For one forward pass. `originals` has the path of each original tensor, by its id."""

    def __init__(self, originals: Mapping[int, str]) -> None:
        self.originals = originals
        self.tracked: Tensor | None = None
        """Any tensor that `vjp` tracks."""
        self.used: list[str] = []
        """The paths of the originals that the backward pass has reached."""
        self._marked: list[weakref.ref[Tensor]] = []

    def mark_primal(self, tensor: Tensor) -> Tensor:
        self._marked.append(weakref.ref(tensor))
        tensor.requires_grad = True
        return tensor

    def mark(self, result: Any, level: int) -> None:
        """Mark the tensors in a call's result that the `vjp` at `level` tracks, and those that they are views of."""
        for tensor in result if isinstance(result, list | tuple) else (result,):
            while isinstance(tensor, Tensor) and internals.level_of(tensor) > level:  # a transform inside the loss
                tensor = torch.func.debug_unwrap(tensor, recurse=False)
            if isinstance(tensor, Tensor) and tensor.requires_grad and internals.level_of(tensor) == level:
                with suppress(RuntimeError):  # another thread has given it a graph, which `is_suspect` will see
                    self.mark_primal(torch.func.debug_unwrap(tensor))
                    if (base := internals.base_of(tensor)) is not None:
                        self.mark_primal(torch.func.debug_unwrap(base))

    def unmark(self) -> None:
        """After the pass, for the tensors that the loss has kept."""
        for reference in self._marked:
            if (tensor := reference()) is not None:
                with suppress(RuntimeError):
                    tensor.requires_grad = False

    def is_suspect(self, tensor: Tensor) -> bool:
        plain = torch.func.debug_unwrap(tensor)
        try:
            return plain.requires_grad and (plain.grad_fn is not None or id(plain) in self.originals)
        except RuntimeError:  # a view that was made under no_grad and then written to is in no graph
            return False

    def linked(self, tensor: Tensor) -> Tensor:
        """The tensor to compute with. One that comes from an original is tied to `vjp`, to see if the loss needs it."""
        if not self.is_suspect(tensor):
            return tensor
        leaves, _ = leaves_beneath(torch.func.debug_unwrap(tensor))
        if any(id(reference()) in leaves for reference in self._marked):
            raise NeedsAutograd("computes in another thread")
        if not (paths := [path for key, path in self.originals.items() if key in leaves]):
            return tensor
        assert self.tracked is not None
        zero = real(self.tracked).flatten()[:0].sum()
        zero.register_hook(lambda grad, used=self.used: used.extend(paths))
        return tensor + zero.to(tensor)
