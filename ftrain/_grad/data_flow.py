"""Tells a cache that a forward pass has built, such as a causal mask, from a value that it computed from data."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import tree

_CASTS = {"to", "type_as", "view_as", "expand_as", "reshape_as"}
"""These take values from their first argument alone."""
_RANDOM = ("rand", "normal", "uniform", "bernoulli", "multinomial", "poisson", "exponential", "dropout")
_TO_PYTHON = ("item", "tolist", "numpy", "__array__", "__float__")


class DataFlow:
    """Follows which tensors of one pass were computed from `sources`, its weights and arguments, or drawn."""

    def __init__(self, sources: Iterable[Tensor]) -> None:
        self._derived = WeakIdKeyDictionary()
        self._has_left = False
        """Whether such a tensor's values have gone to Python, from where any new tensor may have them."""
        self.add(sources)

    def add(self, tensors: Iterable[Any]) -> None:
        for tensor in tensors:
            if isinstance(tensor, Tensor):
                self._derived[tensor] = True

    def observe(self, name: str, operands: Sequence[Tensor], result: Any) -> None:
        self._has_left |= name in _TO_PYTHON and any(map(self.is_from_data, operands))
        if self._has_left and name in ("tensor", "as_tensor", "new_tensor", "full"):
            return self.add([result])
        if name.startswith("new_") or name.endswith("_like"):  # these take only a shape, a dtype or a device
            operands = ()
        if name.startswith(_RANDOM) or any(map(self.is_from_data, operands[:1] if name in _CASTS else operands)):
            self.add(operands[:1] if name == "__setitem__" else tree.leaves(result))

    def is_from_data(self, tensor: Tensor) -> bool:
        return tensor.requires_grad or tensor in self._derived
