"""One call of the user's loss: what it is given, what it may return, and what it leaves behind."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from .._base import internals
from .._base.containers import map_tensors
from .._base.errors import describe, listing, warn
from .._base.interrupts import interruptible
from .._base.modes import is_differentiating, is_transformed
from .._base.precision import Policy, autocast
from .._base.tensors import HALF_DTYPES, address, alias, is_readable
from .._modules.binding import Binding
from .._state.packed import PackedState
from .._state.sharding import full_tensor
from .emulation import Emulation, has_matrix_units
from .guard import Guard, UnsupportedLossError
from .second_order import SecondOrder
from .upcast import UpcastMode


class Forward:
    """A context that keeps the modules bound from the call until it ends, since a backward pass may run them again.

    `engine` is `"func"`, `"autograd"`, or `"auto"` for torch.func with autograd to fall back on.
    """

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        args: Sequence[Any],
        packed: PackedState,
        buffers: dict[str, Tensor],
        policy: Policy,
        engine: str,
    ) -> None:
        self.loss_fn, self.args, self.packed, self.old_buffers = loss_fn, args, packed, buffers
        self.policy, self.engine, self.is_half = policy, engine, policy.compute in HALF_DTYPES
        self.model, self.recast = packed.layout.model, packed.layout.recast
        self.own = {i: self.model.own(i) for i in self.model.owners}
        """The modules' own parameters, which the pass must not use."""
        self.loss: Tensor | None = None
        self._borrowed: list[Tensor] = []
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._stack = ExitStack()
        self._is_nested = is_transformed()
        self._second_order = SecondOrder() if self._is_nested and is_differentiating() else nullcontext()

    def __enter__(self) -> Self:
        if self.is_half and any(group.device.type == "cpu" for group in self.packed.flat_buffers):
            emulate = self.policy.emulate
            if not has_matrix_units(self.policy.compute) if emulate is None else emulate:
                self._stack.enter_context(Emulation())
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)  # the binding undoes more of a pass that failed

    def __call__(self, weights: Sequence[Tensor], wrt: dict[int, Tensor]) -> Tensor | None:
        """The loss, at least float32, on `weights` with the tensors in `wrt` for the leaves to differentiate."""
        self.weights = [
            self._mimic_parameter(i, wrt[i]) if i in wrt else self._constant(i, w) for i, w in enumerate(weights)
        ]
        args = map_tensors(self._argument, tuple(self.args))
        self._first_buffers = self._private_buffers()
        attribute = partial(_attribute, self.engine, self._borrowed)  # a method would make a cycle that holds the state
        self.binding = Binding(self.model, self.weights, self._first_buffers, attribute)
        params = self._stack.enter_context(self.binding.applied())
        self.guard = Guard(self.weights, self.model.index.paths, self._borrowed, self._copies, self.engine)
        device_types = {device.type for device in set(self.packed.devices)}
        with autocast(self.policy.compute, device_types), self.widening(), self._second_order, self.guard:
            result = interruptible(self.loss_fn, params, *args)
        torch.set_grad_enabled(True)  # the loss may have left it off, and the engine puts the caller's back
        if self.guard.pending_error:
            raise self.guard.pending_error
        self.binding.check_nothing_is_lost()
        self.loss, self._aux = _read_result(result, self.packed.scalar_device)
        return self.loss

    def widening(self) -> AbstractContextManager[Any]:
        """For the forward pass, and for a backward pass that may repeat part of it."""
        return UpcastMode(self.weights) if self.is_half else nullcontext()

    def _mimic_parameter(self, i: int, leaf: Tensor) -> Tensor:
        """Give a stand-in the class, attributes and gradient hooks of the module's own parameter."""
        if (own := self.own.get(i)) is not None:
            vars(leaf).update(vars(own))
            internals.pass_as_parameter(leaf)
            if leaf.requires_grad and internals.has_accumulation_hooks(own):
                warn(
                    f"The post-accumulate-grad hook of {self.model.index.paths[i]!r} never runs, since a step fills no "
                    ".grad. Remove it, or use register_hook, which can change the gradient."
                )
            for hook in internals.gradient_hooks(own) if leaf.requires_grad else ():
                leaf.register_hook(partial(_call_hook, hook, own.dtype) if leaf.dtype in HALF_DTYPES else hook)
        return leaf

    def _constant(self, i: int, weight: Tensor) -> Tensor:
        own = self.own.get(i)
        is_subclass = own is not None and type(own) is not torch.nn.Parameter and not own.requires_grad
        if own is not None and is_subclass and address(own) == address(weight):
            return own  # such as a quantized weight, whose layer needs the very object
        leaf = alias(weight)
        if i in self.packed.frozen:
            is_norm = own is not None and self.model.owners[i][0].is_norm
            leaf = self._in_float32(leaf, is_norm) if is_norm or self._must_follow(leaf) else leaf
        return self._mimic_parameter(i, leaf.view_as(leaf) if leaf is weight else leaf)

    def _private_buffers(self) -> dict[str, Tensor]:
        buffers = {path: buffer.clone() for path, buffer in self.old_buffers.items()}
        if self._is_nested and buffers:
            buffers |= self._statistics_by_member(buffers)
        if not self.is_half and not self.recast:
            return buffers
        norms = {site.path for site in self.model.sites if site.is_norm}
        return {path: self._in_float32(b, path.rpartition(".")[0] in norms) for path, b in buffers.items()}

    def _statistics_by_member(self, buffers: dict[str, Tensor]) -> dict[str, Tensor]:
        """Where the members of a vmap share a state but not their data, each needs statistics of its own to write."""
        norms = {site.path for site in self.model.sites if site.is_norm and site.training}
        running = {path: b for path, b in buffers.items() if path.rpartition(".")[0] in norms and b.is_floating_point()}
        tensors = [*self.weights, *self._borrowed] if running else []
        mapped = {level: tensor for tensor in tensors for level in internals.vmaps_over(tensor)}
        for level, tensor in mapped.items():
            zero = tensor.new_zeros((), dtype=torch.bool)
            running = {p: b if level in internals.vmaps_over(b) else b + zero.to(b.device) for p, b in running.items()}
        return running

    def _must_follow(self, tensor: Tensor) -> bool:
        """Whether a tensor has the dtype that some masters had before they became float32, and autocast won't help."""
        return tensor.dtype in self.recast and not (self.is_half and tensor.dtype in HALF_DTYPES)

    def _in_float32(self, tensor: Tensor, is_norm: bool) -> Tensor:
        """A model whose masters became float32 runs as a float32 model. So does a norm layer under autocast."""
        is_half_norm = is_norm and self.is_half and tensor.dtype in HALF_DTYPES
        return tensor.float() if is_half_norm or tensor.dtype in self.recast else tensor

    def _argument(self, tensor: Tensor) -> Tensor:
        if self.engine == "autograd":  # torch.func refuses to change what it didn't make, but autograd would not
            dtype = torch.float32 if self._must_follow(tensor) else tensor.dtype
            copy = tensor.detach().to(dtype, copy=True).requires_grad_(tensor.requires_grad)
            if tensor.requires_grad and not tensor.is_inference():
                self._copies.append((copy, tensor))
            return copy
        self._borrowed.append(tensor)
        return alias(tensor).float() if self._must_follow(tensor) else alias(tensor)

    def new_buffers(self) -> dict[str, Tensor]:
        """After the backward pass: the buffers as the modules left them, in the dtypes that they had."""
        buffers = {}
        for path, buffer in self.binding.buffers().items():
            old, buffer = (
                self.old_buffers.get(path),
                buffer.clone() if self._is_input(path, buffer) else buffer.detach(),
            )
            is_cast = old is not None and old.is_floating_point() and buffer.is_floating_point()
            buffers[path] = buffer.to(old.dtype) if is_cast and old is not None else buffer
        return buffers

    def _is_input(self, path: str, buffer: Tensor) -> bool:
        """Whether a meta-gradient may be wanted for a buffer: one that the pass only read is the next step's too."""
        is_same = self._is_nested and buffer is self._first_buffers.get(path)
        return is_same and is_differentiating() and not internals.was_written(buffer)

    def check_buffers_are_kept(self) -> None:
        """After the backward pass. Some kernels write without a trace, so where it can, this compares values too."""

        def is_kept(path: str, new: Tensor) -> bool:
            if new is not self._first_buffers.get(path) or internals.was_written(new):
                return False
            if not is_readable(new) or new.layout != torch.strided or not new.is_floating_point():
                return True
            return torch.allclose(new, self.old_buffers[path].to(new.dtype), rtol=0, atol=0, equal_nan=True)

        if moved := [path for path, new in self.binding.buffers().items() if not is_kept(path, new)]:
            raise UnsupportedLossError(
                f"The forward pass changed the buffer {listing(moved)}. With per_example, each example runs by itself, "
                "and nothing would clip what it leaves in a buffer. Put that module in eval mode before init, or use "
                "one that keeps no running values."
            )

    def aux(self) -> Any:
        """After the backward pass: what came beside the loss, with no graph, and sharing no memory with the state."""
        if self._aux is None:
            return None
        if is_transformed():
            return map_tensors(torch.clone, self._aux, objects=True)
        owned = {address(weight) for weight in self.weights}
        return map_tensors(lambda t: t.detach().clone() if address(t) in owned else t.detach(), self._aux, objects=True)


def _call_hook(hook: Callable[[Tensor], Any], dtype: torch.dtype, grad: Tensor | None) -> Tensor | None:
    """A parameter's hook gets the gradient of a half copy in the dtype of the parameter that it was written for."""
    if grad is None:
        return None
    given = grad.to(dtype)
    result = hook(given)
    return (given if result is None else result).to(grad.dtype)


def _attribute(engine: str, borrowed: list[Tensor], tensor: Tensor) -> Tensor:
    """What a module's plain tensor attribute is during the pass."""
    if engine == "autograd" and not tensor.requires_grad:
        return tensor.clone()
    borrowed.append(tensor)
    return alias(tensor) if tensor.is_inference() else tensor  # a cache that an evaluation left behind


def _read_result(result: Any, scalar_device: torch.device) -> tuple[Tensor | None, Any]:
    loss, aux = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if loss is None:
        return None, aux
    if type(loss) is int and loss == 0:  # the sum of no terms
        return torch.zeros((), device=scalar_device), aux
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
    return full_tensor(loss).reshape(()).to(torch.promote_types(loss.dtype, torch.float32)), aux
