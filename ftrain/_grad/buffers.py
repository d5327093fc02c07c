"""The modules' buffers in a forward pass, which works on copies of the state's."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from .._base import internals
from .._base.errors import listing
from .._base.modes import is_differentiating
from .._base.tensors import is_readable
from .._modules.model import Model
from .._modules.mutable_value import Buffers, MutableValue, split_tensors
from .errors import UnsupportedLossError
from .leaves import LeafMaker


def private_buffers(
    buffers: Buffers,
    model: Model,
    leaves: LeafMaker,
    others: Sequence[Tensor],
    copy: Callable[[Tensor], Tensor] | None = None,
) -> Buffers:
    """Copies for a pass to write to, in the dtypes that it needs. `others` are the weights and arguments."""
    copies = {path: copy(b) if copy and isinstance(b, Tensor) else b.clone() for path, b in buffers.items()}
    if internals.transform_level():
        copies |= _statistics_by_member(copies, model, others)
    if not leaves.is_half and not leaves.recast:
        return copies
    return {
        path: leaves.in_float32(b, path.rpartition(".")[0] in model.norm_paths)
        if isinstance(b, Tensor)
        else b.map(partial(leaves.in_float32, is_norm=False))
        for path, b in copies.items()
    }


def _statistics_by_member(buffers: Buffers, model: Model, others: Sequence[Tensor]) -> dict[str, Tensor]:
    """Where the members of a vmap share a state but not their data, each needs statistics of its own to write."""
    norms = {site.path for site in model.sites if site.is_norm and site.training}
    running = {path: b for path, b in buffers.items() if path.rpartition(".")[0] in norms and isinstance(b, Tensor)}
    running = {path: b for path, b in running.items() if b.is_floating_point()}
    mapped = {level: tensor for tensor in (others if running else ()) for level in internals.vmaps_over(tensor)}
    for level, tensor in mapped.items():
        zero = tensor.new_zeros((), dtype=torch.bool)
        running = {p: b if level in internals.vmaps_over(b) else b + zero.to(b.device) for p, b in running.items()}
    return running


def next_buffers(old: Buffers, given: Buffers, now: Buffers) -> Buffers:
    """The buffers that the modules hold `now`, detached and in the dtypes of the state's `old` ones.

    Inside an outer derivative, a buffer that the pass was `given` and only read stays attached, for its meta-gradient.
    """
    buffers: Buffers = {}
    may_stay_attached = bool(now) and is_differentiating()
    for path, buffer in now.items():
        if isinstance(buffer, MutableValue):  # a plain attribute keeps the dtypes that the pass gave it
            buffers[path] = buffer.map(Tensor.detach)
            continue
        is_input = may_stay_attached and given.get(path) is buffer and not internals.was_written(now[path])
        buffer, before = buffer.clone() if is_input else buffer.detach(), old.get(path)
        if (
            isinstance(before, Tensor)
            and before.dtype != buffer.dtype
            and before.is_floating_point()
            and buffer.is_floating_point()
        ):
            buffer = buffer.to(before.dtype)
        buffers[path] = buffer
    return buffers


def were_moved(given: Buffers, now: Buffers) -> bool:
    """Whether a pass has replaced a buffer that it was `given`, or has written to one. It reads no tensor's values."""
    (given, old_skeletons), (now, skeletons) = split_tensors(given), split_tensors(now)
    return skeletons != old_skeletons or any(t is not given.get(p) or internals.was_written(t) for p, t in now.items())


def refuse_changed_buffers(old: Buffers, given: Buffers, now: Buffers) -> None:
    """For `per_example`. Some kernels write without a trace, so where it can, this compares values too."""
    (old, old_skeletons), (given, _), (now, skeletons) = map(split_tensors, (old, given, now))

    def is_kept(path: str, new: Tensor) -> bool:
        if new is not given.get(path) or internals.was_written(new):
            return False
        if not is_readable(new) or new.layout != torch.strided or not new.is_floating_point():
            return True
        return torch.allclose(new, old[path].to(new.dtype), rtol=0, atol=0, equal_nan=True)

    moved = [path for path, skeleton in skeletons.items() if old_skeletons.get(path) != skeleton]
    if moved := moved or [path for path, new in now.items() if not is_kept(path, new)]:
        raise UnsupportedLossError(
            f"The forward pass changed the buffer {listing(moved)}. With per_example, each example runs by itself, "
            "and nothing would clip what it leaves in a buffer. Put that module in eval mode before init, or use "
            "one that keeps no running values."
        )
