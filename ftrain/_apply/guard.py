"""Keeps the function that `step.apply` runs from writing to the state's weights, of which it gets no copy."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from .._base.errors import listing
from .._base.tensors import address
from .._grad.guard import Guard
from .._grad.inputs import Inputs
from .._grad.upcast import Upcast

_REMEDY = "To work on a copy, use `with ftrain.bind(state) as model`. To change the state, use step.edit(state, fn)."


class ApplyGuard(Guard):
    def __init__(self, weights: Sequence[Tensor], paths: Sequence[str], upcast: Upcast | None) -> None:
        super().__init__(weights, paths, Inputs(False, (), False), upcast)
        self.looks_at_all = True
        self.written: set[int] = set()
        """The addresses of the other tensors that have been written to."""
        self.saw_escape = False
        """Whether a weight was given to NumPy, or an attribute of a tensor was set."""

    def checked_call(self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self.saw_escape |= name == "__set__"
        if name in ("numpy", "__array__") and address(args[0]) in self.addresses:
            self.saw_escape, args = True, (args[0].clone(), *args[1:])
        return super().checked_call(func, name, args, kwargs)

    def on_write(self, tensor: Tensor) -> None:
        self.written.add(address(tensor))

    def refuse_if_weight(self, target: Tensor, how: str) -> None:
        if address(target) in self.addresses:
            self.stop(_refusal(f"the weight {self._path_of(target)!r} in place, by {how}"))


class UnguardedParameter(nn.Parameter):
    """For a call without the guard. A write through its `.data` moves the version counter, and so is seen."""

    def __new__(cls, *args: Any) -> Any:
        return nn.Parameter(*args)  # for a deep copy

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:
            raise _refusal("a weight, by an assignment to .data")


def unseen_write(paths: Sequence[str]) -> RuntimeError:
    return RuntimeError(
        f"The function changed a weight in place where step.apply could not stop it, so the state holds the changed "
        f"value, which is among {listing(paths)}. {_REMEDY}"
    )


def _refusal(what: str) -> RuntimeError:
    return RuntimeError(f"The function tried to change {what}. step.apply gives it the state's own weights. {_REMEDY}")
