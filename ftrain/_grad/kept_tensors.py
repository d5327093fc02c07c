"""Refuses a tensor that one loss keeps for the next. It has the right value, but no path to the next loss's leaves."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import tree
from .._state.layout import LossKey
from .data_flow import Tags
from .errors import UnsupportedLossError

_CUTS = {"detach", "data", "grad", "tensor"}
"""No gradient flows through these."""


class KeptTensors(Tags):
    """For one call of a step. A tensor's tag has a bit for each loss whose leaves it is a differentiable function of.

    When the next pass begins, the bits move up to a second set, which no loss may have of itself.
    """

    def __init__(self, wrt: Mapping[LossKey, Sequence[int]]) -> None:
        super().__init__()
        self._bits = {key: 1 << k for k, key in enumerate(wrt)}
        self._by_leaf: dict[int, int] = defaultdict(int)
        for key, leaf_ids in wrt.items():
            for i in leaf_ids:
                self._by_leaf[i] |= self._bits[key]

    def begin_pass(self, weights: Sequence[Tensor], shared: Iterable[Tensor], reached: Iterable[int]) -> None:
        """`shared` are the tensors of the shared result, which was computed from the leaves in `reached`."""
        count = len(self._bits)
        self._masks = {
            key: (tensor, ((mask >> count | mask) % (1 << count)) << count)
            for key, (tensor, mask) in self._masks.items()
            if tensor() is not None
        }
        self.set(shared, self._of_leaves(reached))
        for i, mask in self._by_leaf.items():
            self.set([weights[i]], mask)

    def observe(self, name: str, operands: Sequence[Tensor], result: Any) -> None:
        if name == "detach_":
            self.set(operands[:1], 0)
        elif name not in _CUTS and torch.is_grad_enabled():
            results = [t for t in tree.leaves(result) if isinstance(t, Tensor)]
            floats = [t for t in results if t.is_floating_point() or t.is_complex()]
            self.pass_on(name, operands, floats, self.inherited(name, operands))

    def check(self, key: LossKey, loss: Tensor) -> None:
        if (self.of([loss]) >> len(self._bits)) & self._bits.get(key, 0):
            raise UnsupportedLossError(
                f"The loss {key!r} uses a tensor that an earlier pass of this step computed from that loss's weights, "
                "and kept, as in a global or a list. Its gradient would be lost. Return the tensor from a function "
                "that you pass to make_train_step as shared=, or detach() it if it is meant as a constant."
            )

    def _of_leaves(self, leaf_ids: Iterable[int]) -> int:
        mask = 0
        for i in leaf_ids:
            mask |= self._by_leaf.get(i, 0)
        return mask
