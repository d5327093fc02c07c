"""Refuses a tensor that one pass of a step keeps for another, where that would lose a gradient or mix microbatches."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import tree
from .._base import compiler_internals
from .._base.containers import tensors_in
from .._modules.binding import Binding
from .._modules.mutable_value import Buffers, attributes_among, split_tensors
from .._state.layout import LossKey
from .data_flow import Tags
from .errors import UnsupportedLossError

_CUTS = {"detach", "data", "grad", "tensor"}
"""No gradient flows through these."""
_REMEDY = "Return the tensor from the function that make_train_step gets as shared=, by itself or in a container"


class KeptTensors(Tags):
    """For one call of a step. A tensor's tag has a bit for each loss whose leaves it is a differentiable function of.

    When the next pass begins, the bits move up to a second set, which no loss may have of itself.
    """

    def __init__(self, wrt: Mapping[LossKey, Sequence[int]], is_split: bool) -> None:
        super().__init__()
        self._bits = {key: 1 << k for k, key in enumerate(wrt)}
        self._by_leaf: dict[int, int] = defaultdict(int)
        for key, leaf_ids in wrt.items():
            for i in leaf_ids:
                self._by_leaf[i] |= self._bits[key]
        self._attributes: dict[str, int] = {}
        """The tags of the mutable attributes' tensors, of which each pass gets copies."""
        self._from_part = Tags() if is_split else None
        """Marks what the shared pass computes from a microbatch. It runs on all before a loss runs on the first."""
        self._is_shared_pass = self._uses_a_part = False

    def begin_pass(
        self,
        weights: Sequence[Tensor],
        buffers: Buffers,
        args: Sequence[Any],
        shared: Sequence[Tensor],
        reached: Iterable[int],
        is_shared_pass: bool,
    ) -> None:
        """`shared` are the tensors of the shared result, which was computed from the leaves in `reached`."""
        alive = {key: entry for key, entry in self._masks.items() if entry[0]() is not None}
        self._masks = {key: (tensor, self._aged(mask)) for key, (tensor, mask) in alive.items()}
        for path, tensor in split_tensors(attributes_among(buffers))[0].items():
            self.set([tensor], self._aged(self._attributes.get(path, 0)))
        self.set(shared, self._of_leaves(reached))
        for i, mask in self._by_leaf.items():
            self.set([weights[i]], mask)
        self._is_shared_pass, self._uses_a_part = is_shared_pass, False
        if self._from_part:
            self._from_part.set(tensors_in(args) if is_shared_pass else shared, is_shared_pass)

    def end_pass(self, buffers: Buffers) -> None:
        tensors = split_tensors(attributes_among(buffers))[0]
        self._attributes = {path: self.of([tensor]) for path, tensor in tensors.items()}

    @contextmanager
    def watching_compiled(self, binding: Binding) -> Iterator[None]:
        """No mode sees into a compiled module, so its call is wrapped to tag the results."""
        with ExitStack() as stack:
            for module in binding.modules:
                if name := compiler_internals.compiled_call(module):
                    attributes, call = vars(module), vars(module)[name]
                    binding.unnoticed(attributes.__setitem__, name, partial(self._call_and_tag, module, call))
                    stack.callback(binding.unnoticed, attributes.__setitem__, name, call)
            yield

    def observe(self, name: str, operands: Sequence[Tensor], result: Any) -> None:
        if self._from_part and self._is_shared_pass:
            self._from_part.observe(name, operands, result)
        elif self._from_part:
            self._uses_a_part |= bool(self._from_part.inherited(name, operands)) and name != "shape"
        if name == "detach_":
            self.set(operands[:1], 0)
        elif name not in _CUTS and torch.is_grad_enabled():
            self.pass_on(name, operands, _floats(result), self.inherited(name, operands))

    def check(self, key: LossKey, loss: Tensor) -> None:
        if (self.of([loss]) >> len(self._bits)) & self._bits.get(key, 0):
            raise UnsupportedLossError(
                f"The loss {key!r} uses a tensor that an earlier pass of this step computed from that loss's weights, "
                f"and kept, as in a global, a closure or a mutable attribute. Its gradient would be lost. {_REMEDY}, "
                "or detach() it if it is meant as a constant."
            )
        if self._uses_a_part:
            raise UnsupportedLossError(
                "A loss uses a tensor that the shared function has kept, as through a hook or in a global. Over "
                f"Microbatches that tensor may be another microbatch's. {_REMEDY}."
            )

    def _call_and_tag(self, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            self.set(_floats(result), self.of([*module.parameters(), *tensors_in((args, kwargs))]))
        return result

    def _aged(self, mask: int) -> int:
        count = len(self._bits)
        return ((mask >> count | mask) % (1 << count)) << count

    def _of_leaves(self, leaf_ids: Iterable[int]) -> int:
        mask = 0
        for i in leaf_ids:
            mask |= self._by_leaf.get(i, 0)
        return mask


def _floats(result: Any) -> list[Tensor]:
    return [t for t in tree.leaves(result) if isinstance(t, Tensor) and (t.is_floating_point() or t.is_complex())]
