"""What a loss gets of the shared pass, and what its backward pass needs to go on through that pass's graph."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .._base import internals
from .._modules.binding import Binding
from .autograd_guard import AutogradGuard


@dataclass(frozen=True)
class SharedGraph:
    """The result of a shared pass with its graph, which ends in the pass's own `leaves`."""

    result: Any
    tensors: Sequence[Tensor]
    """Those in `result`."""
    leaves: dict[int, Tensor]
    guard: AutogradGuard
    is_emulated: bool

    @contextmanager
    def entered_from(self, binding: Binding, guard: AutogradGuard) -> Iterator[None]:
        """Around a loss's pass. While a backward pass is in this graph, the modules hold the shared pass's weights.

        Activation checkpointing runs modules again there. Autograd runs later nodes first, so the loss's are done.
        """
        undo: list[Callable[[], None]] = []
        upcast = guard.upcast

        def enter(grads: object) -> None:
            if not undo:
                undo.append(binding.swap_parameters(self.guard.weights))
                guard.upcast = self.guard.upcast
                internals.after_backward(leave)

        def leave() -> None:
            guard.upcast = upcast
            while undo:
                undo.pop()()

        with ExitStack() as stack:
            for node in filter(None, {tensor.grad_fn for tensor in self.tensors}):
                stack.enter_context(node.register_prehook(enter))
            try:
                yield
            finally:
                leave()
                for leaf in self.leaves.values():
                    leaf.grad = None


@dataclass(frozen=True)
class SharedInput:
    argument: Any
    reached: Collection[int]
    """The ids of the leaves that the shared result was computed from."""
    graph: SharedGraph | None = None
    """None if the loss differentiates none of those leaves."""
    reused: dict[int, Tensor] = field(default_factory=dict)
    """The shared pass's leaves that serve the loss too, since the weight has the same value and dtype."""
    twins: dict[int, Tensor] = field(default_factory=dict)
    """Its leaves for the loss's other weights. Such a weight's gradient is the sum of both leaves'."""
    keeps_graph: bool = False
    """Whether a later loss needs the graph."""
    casts: dict[int, Tensor] = field(default_factory=dict)
    """As in `AutogradGuard`."""
