"""One call of the user's loss: what it is given, what it may return, and what it leaves behind."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor

from .. import _torch
from .._interrupts import interruptible
from .._messages import describe
from .._precision import autocast
from .._state.binding import Binding
from .._state.contents import Contents
from .._tensors import HALF_DTYPES, address, alias, map_tensors
from .guard import Guard


class Forward:
    """A context that keeps the modules bound from the call until it ends, since a backward pass may run them again."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        args: Sequence[Any],
        contents: Contents,
        buffers: dict[str, Tensor],
        compute: torch.dtype,
    ) -> None:
        self.loss_fn, self.args, self.contents, self.old_buffers = loss_fn, args, contents, buffers
        self.model = contents.layout.model
        self.autocast_dtype = compute if compute in HALF_DTYPES or contents.layout.is_promoted else None
        self.own = {i: self.model.own(i) for i in self.model.owners}
        """The modules' own parameters, which the pass must not use."""
        self.loss: Tensor | None = None
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.close()

    def __call__(self, weights: Sequence[Tensor], wanted: dict[int, Tensor], *, under_func: bool) -> Tensor | None:
        """The loss, at least float32, on `weights` with the tensors in `wanted` for the leaves to differentiate."""
        self.weights = [
            self._dress(i, wanted[i]) if i in wanted else self._constant(i, w) for i, w in enumerate(weights)
        ]
        self.binding = Binding(self.model, self.weights, self._private_buffers())
        args = map_tensors(alias if under_func else _private_copy, tuple(self.args))
        params = self._stack.enter_context(self.binding.applied())
        self.guard = Guard(self.weights, self.model.index.paths, under_func)
        with autocast(self.autocast_dtype, {device.type for device in self.contents.devices}), self.guard:
            result = interruptible(self.loss_fn, params, *args)
        if self.guard.objection:
            raise self.guard.objection
        self.binding.check_nothing_is_lost()
        self.loss, self._aux = _read_result(result, self.contents.home)
        return self.loss

    def _dress(self, i: int, leaf: Tensor) -> Tensor:
        """Give a stand-in the attributes and gradient hooks of the module's own parameter."""
        if (own := self.own.get(i)) is not None:
            vars(leaf).update(vars(own))
            for hook in _torch.gradient_hooks(own):
                leaf.register_hook(hook)
        return leaf

    def _constant(self, i: int, weight: Tensor) -> Tensor:
        own = self.own.get(i)
        if own is None:
            return alias(weight)
        if type(own) is not torch.nn.Parameter and not own.requires_grad and address(own) == address(weight):
            return own  # a subclass, such as a quantized weight, whose layer needs the very object
        leaf = self._for_norm(alias(weight)) if self.model.owners[i][0].is_norm else alias(weight)
        vars(leaf).update(vars(own))
        return leaf

    def _private_buffers(self) -> dict[str, Tensor]:
        buffers = {path: buffer.clone() for path, buffer in self.old_buffers.items()}
        if self.autocast_dtype:
            norms = {site.path for site in self.model.sites if site.is_norm}
            buffers |= {path: self._for_norm(b) for path, b in buffers.items() if path.rpartition(".")[0] in norms}
        return buffers

    def _for_norm(self, tensor: Tensor) -> Tensor:
        """A norm layer's kernels want all its tensors in the dtype of its master weights."""
        demoted = tensor.dtype == torch.float64 and self.autocast_dtype in HALF_DTYPES
        return tensor.float() if self.autocast_dtype and (tensor.dtype in HALF_DTYPES or demoted) else tensor

    def new_buffers(self) -> dict[str, Tensor]:
        """After the backward pass: the buffers as the modules left them, in the dtypes that they had."""
        buffers = {}
        for path, buffer in self.binding.buffers().items():
            old, buffer = self.old_buffers.get(path), buffer.detach()
            is_cast = old is not None and old.is_floating_point() and buffer.is_floating_point()
            buffers[path] = buffer.to(old.dtype) if is_cast and old is not None else buffer
        return buffers

    def aux(self) -> Any:
        """After the backward pass: what came beside the loss, with no graph, and sharing no memory with the state."""
        if self._aux is None:
            return None
        if _torch.transform_level():
            return map_tensors(torch.clone, self._aux, objects=True)
        owned = {address(weight) for weight in self.weights}
        return map_tensors(lambda t: t.detach().clone() if address(t) in owned else t.detach(), self._aux, objects=True)


def _private_copy(tensor: Tensor) -> Tensor:
    """torch.func refuses to change an argument, but plain autograd would let the loss do so."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _read_result(result: Any, home: torch.device) -> tuple[Tensor | None, Any]:
    loss, aux = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if loss is None:
        return None, aux
    if type(loss) is int and loss == 0:  # the sum of no terms
        return torch.zeros((), device=home), aux
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        if isinstance(loss, Tensor):
            remedy = (
                "Reduce it with .mean() or .sum()." if loss.numel() != 1 else "Make it a real floating-point value."
            )
        elif isinstance(loss, float):
            remedy = "Return the tensor itself, without .item() or float()."
        else:
            remedy = "Pick the loss out of it, and return anything else as aux."
        error = ValueError if isinstance(loss, Tensor) else TypeError
        raise error(
            f"loss_fn must return a scalar tensor, (scalar, aux) or None, but the loss is {describe(loss)}. {remedy}"
        )
    return loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32)), aux
