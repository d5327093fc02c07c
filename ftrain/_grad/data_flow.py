"""Follows what the tensors of a forward pass were computed from, to tell a cache from a result of the pass."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from .. import tree
from .._base.containers import attributes, is_plain_record, tensors_in
from .._base.errors import warn

_DATA, _WEIGHTS = 1, 2
_CASTS = {"to", "type_as", "view_as", "expand_as", "reshape_as"}
_RANDOM = ("rand", "normal", "uniform", "bernoulli", "multinomial", "poisson", "exponential", "dropout")
_TO_PYTHON = ("item", "tolist", "numpy", "__array__", "__float__")
_FROM_PYTHON = ("tensor", "as_tensor", "new_tensor", "full")


class Tags:
    """A bit mask for each tensor, which a call's results inherit from its operands."""

    def __init__(self) -> None:
        self._masks: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        """By id. A weak dictionary would run Python when a tensor dies, and a Ctrl-C in that callback is lost."""

    def observe(self, name: str, operands: Sequence[Tensor], result: Any) -> None:
        """Take one call. For the read of an attribute, `name` is the attribute's."""
        self.pass_on(name, operands, result, self.inherited(name, operands))

    def of(self, tensors: Iterable[Tensor]) -> int:
        mask = 0
        for tensor in tensors:
            if (entry := self._masks.get(id(tensor))) and entry[0]() is tensor:
                mask |= entry[1]
        return mask

    def set(self, values: Iterable[Any], mask: int) -> None:
        for value in values:
            if isinstance(value, Tensor):
                self._masks[id(value)] = weakref.ref(value), mask

    def inherited(self, name: str, operands: Sequence[Tensor]) -> int:
        """Without the operands that give only a shape, a dtype or a device."""
        if name.startswith("new_") or name.endswith("_like"):
            return 0
        return self.of(operands[:1] if name in _CASTS else operands)

    def pass_on(self, name: str, operands: Sequence[Tensor], result: Any, mask: int) -> None:
        if mask:
            self.set(operands[:1] if name == "__setitem__" else tree.leaves(result), mask)


class DataFlow(Tags):
    """Tags the tensors that come from the weights, and those that come from the arguments or from a random draw."""

    def __init__(self, weights: Iterable[Tensor], arguments: Iterable[Tensor]) -> None:
        super().__init__()
        self.set(weights, _WEIGHTS)
        self.set(arguments, _DATA)
        self._in_python = 0
        """The tags of the values that have gone to Python, from where any new tensor may have them."""

    def observe(self, name: str, operands: Sequence[Tensor], result: Any) -> None:
        mask = self.inherited(name, operands) | _DATA * name.startswith(_RANDOM)
        self._in_python |= mask if name in _TO_PYTHON else 0
        self.pass_on(name, operands, result, mask | (self._in_python if name in _FROM_PYTHON else 0))

    def is_from_data(self, tensor: Tensor) -> bool:
        return tensor.requires_grad or bool(self.of([tensor]))


def warn_of_stored_results(args: Sequence[Any], copies: Sequence[Any], flow: DataFlow) -> None:
    """A loss that updates a running value in an object expects the caller to see that, but it has edited a copy."""
    for arg, copy in zip(args, copies):
        fields = attributes(copy).items() if copy is not arg and is_plain_record(arg) else ()
        for name in (name for name, value in fields if hasattr(arg, name) and flow.of(tensors_in(value)) & _WEIGHTS):
            warn(
                f"loss_fn stored a result in {name!r} of its {type(arg).__name__} argument. A loss gets a copy of such "
                "an object, so the caller's stays as it was. Return the value as aux."
            )
