"""Finds, after a pass, the writes to the weights that no guard saw.

The guard stops a write before it happens, at the price of a Python call for every torch call of the loss. For small
weights on a CPU it is cheaper to copy them before the pass, and to compare them after it.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from .._base import internals
from .._base.errors import listing
from .._base.tensors import CPU, as_bytes
from .._state.flat_buffer import FlatBuffer
from .._state.flat_group import BLOCK
from .._state.packed import PackedState
from .._state.slots import WEIGHTS
from .errors import UnsupportedLossError, weight_was_edited

_LARGEST = 1 << 24
"""In bytes."""
_BYTES_PER_CALL, _CALLS_PER_TENSOR = 40_000, 0.6
"""What copying and comparing cost, in calls through the guard."""


def snapshot_cost(packed: PackedState) -> float:
    """The cost of a `WeightSnapshot`, in calls through the guard. Infinite where none can be taken."""
    layout, frozen = packed.layout, packed.frozen.values()
    size = sum(group.shape[0] * BLOCK * group.dtype.itemsize for group in packed.flat_buffers)
    are_plain = all(type(t) is Tensor and t.layout == torch.strided and not t.is_quantized for t in frozen)
    if layout.shard_specs or not are_plain or any(device != CPU for device in packed.devices):
        return math.inf
    size += sum(tensor.nbytes for tensor in frozen)
    tensors = len(packed.flat_buffers) + len(frozen)
    return size / _BYTES_PER_CALL + tensors * _CALLS_PER_TENSOR if size <= _LARGEST else math.inf


class WeightCheck:
    """A context around a pass, which refuses the loss if it has changed a weight.

    With a snapshot it sees every change, and undoes it. Without one it sees only those that version counters show.
    """

    def __init__(self, packed: PackedState, leaves: Sequence[Tensor], has_snapshot: bool, reads_versions: bool) -> None:
        self.paths, self.leaves = packed.layout.paths, leaves
        self.snapshot = WeightSnapshot(packed) if has_snapshot else None
        self.read = Tensor.data_ptr if has_snapshot else internals.writes if reads_versions else None
        self.trusts_versions = True
        """False after an operation such as `unsqueeze_`, which counts as a write but changes no value."""

    def __enter__(self) -> None:
        self.before = list(map(self.read, self.leaves)) if self.read else []

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        edited = self.snapshot.restore() if self.snapshot else []
        if not self.read or isinstance(error, UnsupportedLossError | KeyboardInterrupt):
            return
        if edited:
            raise weight_was_edited(edited[0], "which has been undone")
        if (self.snapshot or self.trusts_versions) and (after := list(map(self.read, self.leaves))) != self.before:
            paths = list(compress(self.paths, map(operator.ne, self.before, after)))
            if self.snapshot:
                raise weight_was_edited(paths[0], "by an assignment to .data")
            raise UnsupportedLossError(
                f"loss_fn changed a weight in place, in compiled code or in another thread, so the step could not stop "
                f"it. The state holds the changed value, which is among {listing(paths)}. A step changes weights only "
                "through its optimizer: work on a clone, or edit state.params between steps."
            )


class WeightSnapshot:
    """The bytes of a state's master weights and frozen leaves."""

    def __init__(self, packed: PackedState) -> None:
        self.paths, self.runs = packed.layout.paths, list[dict[int, Tensor] | FlatBuffer]()
        """Each is a packed buffer, or separate leaves of one dtype by id."""
        for group, flat_buffers in packed.flat_buffers.items():
            weights = flat_buffers[WEIGHTS]
            self.runs.append(dict(zip(group.leaf_ids, weights.leaves)) if weights.flat is None else weights)
        by_dtype = defaultdict[torch.dtype, dict[int, Tensor]](dict)
        for i, tensor in packed.frozen.items():
            by_dtype[tensor.dtype][i] = tensor
        self.runs += by_dtype.values()
        self.before = list(map(_to_bytes, self.runs))

    def restore(self) -> list[str]:
        """Undo any writes since the snapshot. Returns the paths of the leaves that had changed."""
        changed = [
            i for run, before in zip(self.runs, self.before) if _to_bytes(run) != before for i in _restore(run, before)
        ]
        return [self.paths[i] for i in sorted(changed)]


def _to_bytes(run: dict[int, Tensor] | FlatBuffer) -> bytes:
    if isinstance(run, FlatBuffer):
        return run.flat.numpy().tobytes()  # type: ignore[union-attr]
    tensors = list(run.values())
    return as_bytes(internals.concatenate(tensors) if len(tensors) > 1 else tensors[0].clone()).numpy().tobytes()


def _restore(run: dict[int, Tensor] | FlatBuffer, before: bytes) -> Iterator[int]:
    data = torch.frombuffer(bytearray(before), dtype=torch.uint8)
    if isinstance(run, FlatBuffer):
        leaves, old = dict(zip(run.group.leaf_ids, run.leaves)), run.group.views(data.view(run.group.dtype))
    else:
        leaves, sizes = run, [leaf.nbytes for leaf in run.values()]
        old = [part.view(leaf.dtype).view(leaf.shape) for part, leaf in zip(data.split(sizes), run.values())]
    for (i, leaf), values in zip(leaves.items(), old):
        if not torch.equal(as_bytes(leaf), as_bytes(values)):
            leaf.copy_(values)
            yield i
