"""Gives the float32 master's value to arithmetic on a half-precision weight, as autocast leaves it in float32.

Otherwise `w - anchor` would not be zero at the anchor, and a teacher would average rounded weights.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from torch import Tensor

from .._base import internals
from .._base.errors import warn
from .._base.tensors import HALF_DTYPES, address
from .._state.narrow import NarrowLeaf
from .._state.packed import PackedState
from .in_place import edits_first_argument

MASTER = "_ftrain_master"


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


VIEWS = _names(
    """__get__ __getitem__ detach view view_as reshape reshape_as flatten unflatten ravel contiguous t transpose permute
    movedim swapaxes swapdims broadcast_to tensor_split squeeze unsqueeze expand expand_as narrow select diagonal split
    chunk unbind __iter__ to type type_as float double cpu"""
)
"""These may return a view of their first argument. Where they copy instead, they copy the master."""
_DIFFERENCES = _names(
    "sub __sub__ __rsub__ rsub subtract mse_loss l1_loss smooth_l1_loss huber_loss dist cdist pairwise_distance"
)
ARITHMETIC = _DIFFERENCES | _names(
    """add __add__ __radd__ mul __mul__ __rmul__ multiply div __truediv__ __rtruediv__ __rdiv__ divide addcmul addcdiv
    lerp neg __neg__ clone where masked_fill maximum minimum clamp clip max min amax amin argmax argmin topk sort
    round floor ceil sign sqrt rsqrt log log1p sigmoid tanh sin cos softmax log_softmax softplus relu normalize
    cosine_similarity lt le gt ge eq ne __lt__ __le__ __gt__ __ge__ __eq__ __ne__ equal allclose isclose tril triu
    add_ __iadd__ sub_ __isub__ mul_ __imul__ lerp_ addcmul_ copy_ __setitem__ tolist item
    clamp_min clamp_max masked_select flip roll repeat tile pad diag diff cumsum prod median quantile kthvalue logsumexp
    trunc log2 log10 expm1 reciprocal erf gelu silu hardtanh leaky_relu interpolate true_divide kl_div nan_to_num
    fake_quantize_per_tensor_affine fake_quantize_per_channel_affine"""
)
ON_LISTS = _names("cat concat concatenate stack hstack vstack") | {
    f"_foreach_{name}{suffix}" for name in ("add", "sub", "mul", "div", "lerp", "copy", "norm") for suffix in ("", "_")
}


class _View(NamedTuple):
    """A view of a weight, or rows that were looked up in one. It is kept, so that its id stays its own."""

    tensor: Tensor
    source: Tensor
    make: Callable[[Tensor], Tensor]
    """Makes the same of the source's master."""
    writes: int


class Masters:
    """Follows one pass's half weights and their views by identity. `leaf_ids` are those that have a half copy."""

    def __init__(self, packed: PackedState, weights: Sequence[Tensor], leaf_ids: Sequence[int]) -> None:
        self.packed = packed
        self._leaves = dict(zip(map(id, map(weights.__getitem__, leaf_ids)), leaf_ids))
        self.ids = set(self._leaves)
        """Of the weights and of their views."""
        self._views: dict[int, _View] = {}

    def call_view(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if id(source := args[0]) not in self.ids or result is source:
            return result

        def again(master: Tensor) -> Any:
            return func(master, *args[1:], **kwargs)

        if isinstance(result, Tensor) and address(result) != address(source):
            is_attribute = func.__name__ == "__get__"  # such as `.grad`
            return result if is_attribute or not result.is_floating_point() else again(self.widened(source))
        if isinstance(result, Tensor) and result.dtype == source.dtype:
            self.follow(result, source, again)
        elif type(result) is tuple:
            for k, part in enumerate(result):
                self.follow(part, source, partial(lambda k, master: again(master)[k], k))
        return result

    def substitute(self, name: str, args: Sequence[Any]) -> list[Any]:
        """`args` with each weight, also in a list, in float32."""
        if name in _DIFFERENCES and any(map(self._is_rounded_constant, args)):
            return list(args)  # as in `w - anchor.to(w.dtype)`, which is zero only if both are rounded
        if name in _DIFFERENCES and self.packed.layout.shard_specs:
            self._warn_of_shards(args)
        kept = int(edits_first_argument(name, {}))  # looked-up rows may be written to
        return [*args[:kept], *map(self.widened, args[kept:])]

    def widened(self, value: Any) -> Any:
        """For a weight or a view of one, a new tensor with the master's values, whose gradient goes to `value`."""
        if type(value) in (list, tuple):
            return type(value)(map(self.widened, value))
        if id(value) not in self.ids or value.dtype not in HALF_DTYPES:
            return value
        master = self._master_of(value)
        return value.float() if master is None else value.float() + (master - value.detach())

    def _is_rounded_constant(self, value: Any) -> bool:
        is_half = isinstance(value, Tensor) and value.dtype in HALF_DTYPES
        return is_half and not value.requires_grad and id(value) not in self.ids

    def attach(self, weights: Sequence[Tensor]) -> None:
        """Put each master on its weight, where `torch.compile`d code can find it. Of a narrow one, its parts."""
        layout, stored = self.packed.layout, self.packed.stored_weights()
        for i in self._leaves.values():
            own = stored[i]
            if isinstance(own, NarrowLeaf) and i not in layout.shard_specs:
                setattr(weights[i], MASTER, tuple(own.tensors))
            elif (master := self._master_of(weights[i])) is not None:
                setattr(weights[i], MASTER, master)

    def follow(self, view: Tensor, source: Tensor, make: Callable[[Tensor], Tensor]) -> None:
        """Follow `view`, if `source` is followed."""
        if id(source) in self.ids:
            self.ids.add(id(view))
            self._views[id(view)] = _View(view, source, make, internals.writes(view))

    def _master_of(self, tensor: Tensor) -> Tensor | None:
        """None if this rank has only a shard of it, or if the loss has written to its looked-up rows."""
        if (i := self._leaves.get(id(tensor))) is not None:
            return None if i in self.packed.layout.shard_specs else self._masters[i].detach()
        view = self._views[id(tensor)]
        master = self._master_of(view.source) if internals.writes(tensor) == view.writes else None
        return None if master is None else view.make(master)

    @cached_property
    def _masters(self) -> Sequence[Tensor]:
        return self.packed.weights()

    def _warn_of_shards(self, args: Sequence[Any]) -> None:
        for arg in args:
            while id(arg) in self._views:
                arg = self._views[id(arg)].source
            if (i := self._leaves.get(id(arg))) in self.packed.layout.shard_specs and i is not None:
                warn(
                    f"The loss takes a difference with {self.packed.layout.paths[i]!r}, whose float32 master is "
                    "sharded, so it sees the weight rounded to half precision. Name it in Policy(keep_fp32=...)."
                )
