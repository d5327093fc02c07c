"""The guard of the torch.func engine: it finds what `vjp` would differentiate wrongly without saying so."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import tree
from .._base import internals
from .._base.containers import map_tensors
from .errors import NeedsAutograd
from .guard import Guard, tensor_arguments
from .inputs import Inputs
from .untracked import UntrackedGraphs
from .upcast import Upcast

_AUTOGRAD = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_NO_GRADIENT = {
    "__get__",
    "__set__",
    "detach",
    "item",
    "tolist",
    "size",
    "dim",
    "numel",
    "__len__",
    "__repr__",
    "__format__",
}
"""No gradient flows through these."""
_VIEWS = {getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH", "real", "imag")}
"""The attributes through which one does."""


class FuncGuard(Guard):
    """Active during the forward pass. `can_fall_back` is whether the loss will move to autograd if it needs to."""

    def __init__(
        self,
        weights: Sequence[Tensor],
        paths: Sequence[str],
        inputs: Inputs,
        upcast: Upcast | None,
        can_fall_back: bool,
        untracked: "UntrackedGraphs | None",
    ) -> None:
        super().__init__(weights, paths, inputs, upcast)
        self.can_fall_back, self.untracked = can_fall_back, untracked
        self.level, self.looks_at_all = internals.transform_level(), True

    def checked_call(self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if name == "custom_function_call" and self.can_fall_back:
            # Its backward may run the module again, and call autograd, out of this guard's sight.
            self.stop(NeedsAutograd(f"uses the custom autograd.Function {args[0].__name__}"))
        if name in ("grad", "backward") and func in _AUTOGRAD:
            # A torch.func transform inside the loss calls autograd too, but on tensors that it has wrapped itself.
            levels = [internals.level_of(t) for t in tree.leaves(args[1:2]) if isinstance(t, Tensor)]
            if name == "backward" or not levels or any(-1 <= level <= self.level for level in levels):
                self.stop(NeedsAutograd("calls autograd itself"))
        if kwargs.get("sparse") and name.startswith("embedding") and self.level > 1:
            kwargs = {**kwargs, "sparse": False}  # vmap has no sparse tensors, and the step wants a dense gradient
        if not self.untracked or (name in _NO_GRADIENT and func not in _VIEWS):
            return super().checked_call(func, name, args, kwargs)
        if torch.is_grad_enabled() and any(map(self.untracked.is_suspect, tensor_arguments(args, kwargs))):
            args, kwargs = map_tensors(self.checked_tensor, (tuple(args), dict(kwargs)))
        result = super().checked_call(func, name, args, kwargs)
        self.untracked.mark(args[0] if name == "__setitem__" else result, self.level)
        return result

    def checked_tensor(self, tensor: Tensor) -> Tensor:
        try:
            return self.untracked.linked(tensor) if self.untracked else tensor
        except NeedsAutograd as error:
            self.stop(NeedsAutograd(*error.args))

    def on_data_assignment(self) -> None:
        self.stop(NeedsAutograd("assigns to a tensor's .data"))

    def on_write(self, tensor: Tensor) -> None:
        if self.inputs.is_borrowed(tensor):
            self.stop(NeedsAutograd("changes an argument, or a module's plain attribute, in place"))
