"""Traces a gradient that isn't finite to the call whose derivative first gave that, as the forward watch does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .. import tree
from .._base import internals
from .._modules.model import Model
from .callsite import Call, Watch, flaw, tensors_in
from .report import Fault


class BackwardWatch(Watch):
    """Hooks each node of the graph as the forward pass makes it. The hooks go with the graph."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.numbers: dict[Any, int] = {}
        """Of the nodes, during the forward pass. Afterwards only the graph may hold them."""
        self.count = 0
        self.leaves: dict[int, Tensor] = {}
        self.origins: dict[int, Fault] = {}
        """For each node that has been sent a gradient that isn't finite."""

    def begin(self, params: Any, args: tuple[Any, ...]) -> None:
        leaves = [*map(self.model.own, self.model.owners), *tree.leaves(params)]
        self.numbers, self.leaves = {}, {id(leaf): leaf for leaf in leaves}

    def end(self, loss: Any) -> None:
        if isinstance(loss, Tensor) and loss.grad_fn:
            self._hook(loss.grad_fn, Call("loss_fn", None, None, None))
        self.numbers, self.leaves = {}, {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        outputs = tensors_in((result, args[0] if getattr(func, "__name__", "") == "__setitem__" else None))
        with internals.outside_modes():
            if new := [node for output in outputs if (node := output.grad_fn) and node not in self.numbers]:
                call = self.call(func)
                for node in new:
                    self._hook(node, call)
        return result

    def _hook(self, last: Any, call: Call) -> None:
        """One call may make several nodes."""
        pending = [last] if self._is_new(last) else []
        while pending:
            node = pending.pop()
            children = [child for child, _ in node.next_functions]
            pending += [child for child in children if child is not None and self._is_new(child)]
            is_leaf = [id(getattr(child, "variable", None)) in self.leaves for child in children]
            targets = [(self.numbers.get(child), own) for child, own in zip(children, is_leaf)]
            is_custom = isinstance(node, BackwardCFunction)  # no mode saw it made, so `call` is the one that reads it
            own = replace(call, operation=node.name().removesuffix("Backward"), line=None) if is_custom else call
            if children:
                node.register_hook(partial(self._after, self.numbers[node], targets, own))

    def _is_new(self, node: Any) -> bool:
        self.count += 1
        return self.numbers.setdefault(node, self.count) == self.count

    def _after(
        self, number: int, targets: list[tuple[Any, bool]], call: Call, results: Sequence[Any], given: Sequence[Any]
    ) -> None:
        for (target, is_leaf), grad in zip(targets, results):
            if not self.fault and (kind := flaw(grad)):
                dtype = str(grad.dtype).removeprefix("torch.")
                message = f"The backward pass fails at {call}, whose gradient has {kind} in {dtype}."
                origin = self.origins.get(number) if any(map(flaw, given)) else None
                origin = self.origins.setdefault(target, origin or call.fault("backward", message))
                self.fault = origin if is_leaf else None
