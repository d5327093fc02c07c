"""One call of the function that a step was given as `shared=`."""

from typing import Any

from torch import Tensor

from .._base import internals
from .._base.containers import tensors_in
from .._base.errors import warn
from .autograd_guard import AutogradGuard
from .forward import Forward
from .guard import Guard
from .shared_input import SharedGraph


class SharedForward(Forward):
    """A forward pass that has no loss. Its `aux` is a `SharedGraph`."""

    is_shared_pass = True

    def call(self, guard: Guard | None) -> tuple[Tensor | None, Any]:
        assert isinstance(guard, AutogradGuard)
        guard.generators, given = (
            {},
            {id(tensor): (tensor, internals.writes(tensor)) for tensor in tensors_in(self._args)},
        )
        _, result = super().call(guard)
        tensors = tensors_in(result, objects=True)
        edited = [t for t in tensors_in(self._args) if id(t) not in given or internals.writes(t) != given[id(t)][1]]
        if not set(map(id, tensors)).issuperset(map(id, edited)):
            warn(
                "The shared function changed its arguments, but each loss gets its own copy of the step's. Return the "
                "changed batch as part of the shared result, or change it before the step."
            )
        return None, SharedGraph(result, tensors, {i: self.weights[i] for i in self.wrt}, guard, self.plan.emulates)

    def read_result(self, result: Any) -> tuple[Tensor | None, Any]:
        return None, result

    def read_aux(self, aux: Any) -> Any:
        return aux
