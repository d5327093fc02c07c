"""Marks on the modules' own tensors, by which a later edit shows. A state ignores such an edit, so the step warns.

The marks are kept by module, since `init` or `write_back` of any state accounts for what the module then holds.
"""

import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from .. import tree
from .._base import internals
from .._base.tensors import address, as_bytes
from .model import Model
from .watched_name import watch

_SAMPLE = 256
"""About how many of a tensor's values are compared, since a write through `.data` leaves no other trace."""


class Mark(NamedTuple):
    identity: int
    writes: int
    address: int
    sample: Tensor | None

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(id(tensor), internals.writes(tensor), address(tensor), sample_of(tensor))

    def was_edited(self, tensor: Tensor) -> bool:
        """Moving or casting a module is no edit. Values on a device are not read."""
        if id(tensor) == self.identity and internals.writes(tensor) != self.writes:
            return True
        if self.sample is None or self.sample.device != tensor.device:
            return False
        if tensor.is_cpu:
            return not self.matches(tensor)
        return self.sample.dtype == tensor.dtype and address(tensor) != self.address

    def matches(self, tensor: Tensor) -> bool:
        """Whether `tensor` seems to have the values that were marked, in the narrower of the two dtypes."""
        now, then = sample_of(tensor), self.sample
        if now is None or then is None:
            return True
        dtype = min(now.dtype, then.dtype, key=lambda dtype: dtype.itemsize)
        return torch.equal(as_bytes(now.to(then.device, dtype)), as_bytes(then.to(dtype)))


class AttributeMark:
    """Of a mutable attribute. A reset often assigns the None that the module still has: `key` sees that."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self._value, self.key = id(vars(module)[name]), watch(module, vars(module), name)
        self.tensors = [t for t in tree.leaves(vars(module)[name]) if isinstance(t, Tensor) and not t.is_inference()]
        self._versions = list(map(internals.version, self.tensors))

    def was_edited(self, value: object) -> bool:
        is_assigned = self.key.assignments > 0 or id(value) != self._value
        return is_assigned or list(map(internals.version, self.tensors)) != self._versions


_marks: weakref.WeakKeyDictionary[nn.Module, dict[str, Mark]] = weakref.WeakKeyDictionary()
_attribute_marks: weakref.WeakKeyDictionary[nn.Module, dict[str, AttributeMark]] = weakref.WeakKeyDictionary()


def mark_modules(model: Model, attributes: Iterable[str] = ()) -> None:
    """Accept all that the modules hold now. `attributes` has the paths of those that a state holds."""
    for site in model.sites:
        _marks[site.module] = {name: Mark.of(tensor) for name, tensor in own_tensors(site.module)}
        for name in _attribute_marks.pop(site.module, {}):
            mark_attribute(site.module, name)
    for owner, _, name in (path.rpartition(".") for path in attributes):
        mark_attribute(model.sites[model.positions[owner]].module, name)


def mark_attribute(module: nn.Module, name: str) -> AttributeMark | None:
    """The attribute's mark, which is made now if it has none. None if the module lacks the attribute."""
    if name not in vars(module):
        return None
    marks = _attribute_marks.setdefault(module, {})
    if name not in marks:
        marks[name] = AttributeMark(module, name)
    return marks[name]


def marks_of(module: nn.Module) -> dict[str, Mark] | None:
    """By the name of a parameter or buffer. None for a module that was unpickled or copied."""
    return _marks.get(module)


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for table in (internals.parameter_table(module), internals.buffer_table(module)):
        yield from ((name, tensor) for name, tensor in table.items() if tensor is not None)


def sample_of(tensor: Tensor) -> Tensor | None:
    """A copy of evenly spaced values, or None for a tensor that has no plain memory."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and not (tensor.is_quantized or tensor.is_nested)
    if not is_plain or tensor.layout != torch.strided or tensor.is_meta:
        return None
    return tensor.detach().flatten()[:: tensor.numel() // _SAMPLE | 1].clone()
