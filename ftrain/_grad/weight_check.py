"""Finds, after a pass, the writes to the weights that no guard saw.

The guard stops a write before it happens, at the price of a Python call for every torch call of the loss. For small
weights on a CPU it is cheaper to copy them before the pass, and to compare them after it.
"""

import itertools
import math
import operator
import types
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from .._base import internals
from .._base.errors import listing
from .._base.tensors import CPU, as_bytes
from .._state.packed import PackedState
from .._state.slots import BLOCK, WEIGHTS
from .errors import UnsupportedLossError, weight_was_edited

_LARGEST = 1 << 24
"""In bytes."""
_BYTES_PER_CALL, _CALLS_PER_TENSOR = 40_000, 0.1
"""What copying and comparing cost, in calls through the guard."""
_SMALL = 1 << 14
"""In bytes. A tensor of this size takes as long to copy as to read by itself."""
_nbytes = operator.attrgetter("nbytes")
_weights, _flat, _dtype = operator.itemgetter(WEIGHTS), operator.attrgetter("flat"), operator.attrgetter("dtype")


def snapshot_cost(packed: PackedState) -> float:
    """The cost of a `WeightSnapshot`, in calls through the guard. Infinite where none can be taken."""
    layout, frozen = packed.layout, packed.frozen.values()
    size = sum(group.shape[0] * BLOCK * group.dtype.itemsize for group in packed.flat_buffers)
    are_plain = all(type(t) is Tensor and t.layout == torch.strided and not t.is_quantized for t in frozen)
    if layout.shard_specs or not are_plain or any(device != CPU for device in packed.devices):
        return math.inf
    size += sum(map(_span, frozen))
    tensors = len(packed.flat_buffers) + len(frozen)
    return size / _BYTES_PER_CALL + tensors * _CALLS_PER_TENSOR if size <= _LARGEST else math.inf


class WeightCheck:
    """A context around a pass, which refuses the loss if it has changed a weight.

    With a snapshot it sees every change, and undoes it. Without one it sees only those that version counters show.
    """

    def __init__(
        self, paths: Sequence[str], leaves: Sequence[Tensor], snapshot: "WeightSnapshot | None", reads_versions: bool
    ) -> None:
        self.paths, self.leaves, self.snapshot = paths, leaves, snapshot
        self.readers: Sequence[Callable[[Tensor], Any]] = (
            (Tensor.data_ptr, Tensor.stride) if snapshot else (internals.version,) if reads_versions else ()
        )
        self.trusts_versions = True
        """False after an operation such as `unsqueeze_`, which counts as a write but changes no value."""

    def __enter__(self) -> None:
        try:
            self.before = self._read()
        except RuntimeError:  # a frozen parameter of a subclass may have no version counter, or no memory
            self.readers, self.before = (), []

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        edited = self.snapshot.restore() if self.snapshot else []
        if error and isinstance(error, UnsupportedLossError | KeyboardInterrupt):
            return
        if edited:
            raise weight_was_edited(edited[0], "which has been undone")
        if (self.snapshot or self.trusts_versions) and (after := self._read()) != self.before:
            paths = list(compress(self.paths, map(operator.ne, zip(*self.before), zip(*after))))
            if self.snapshot:
                raise weight_was_edited(paths[0], "by an assignment to .data")
            raise UnsupportedLossError(
                f"loss_fn changed a weight in place, in compiled code or in another thread, so the step could not stop "
                f"it. The state holds the changed value, which is among {listing(paths)}. A step changes weights only "
                "through its optimizer: work on a clone, or edit state.params between steps."
            )

    def allow_new_memory(self) -> None:
        """For a pass in which the guard has let a leaf's `.data` be assigned."""
        if self.snapshot:
            self.readers, self.before = (), []

    def _read(self) -> list[list[Any]]:
        return [list(map(read, self.leaves)) for read in self.readers]


class FrozenRows:
    """Keeps a state's frozen leaves as vectors of bytes, which can be joined in one call."""

    def __init__(self) -> None:
        self._frozen: object = None
        self._rows: list[Tensor] = []

    def of(self, frozen: dict[int, Tensor]) -> list[Tensor]:
        if frozen is not self._frozen:
            self._frozen, self._rows = frozen, list(map(_memory_of, frozen.values()))
        return self._rows


class WeightSnapshot:
    """The bytes of a state's master weights and frozen leaves."""

    def __init__(self, packed: PackedState, frozen_rows: FrozenRows) -> None:
        self.packed = packed
        buffers = list(map(_weights, packed.flat_buffers.values()))
        flats = list(map(_flat, buffers))
        self.runs: list[list[Tensor]] = [flats, frozen_rows.of(packed.frozen)]
        """Lists of tensors that `torch.cat` can join."""
        if types.NoneType in set(map(type, flats)) or len(set(map(_dtype, flats))) > 1:
            self.runs[0] = [_memory_of(leaf) for flat_buffer in buffers for leaf in flat_buffer.leaves]
        self._spare: list[list[bytearray]] = packed.layout.model.caches.setdefault("snapshots", [])
        """The memory of earlier snapshots. Page faults on fresh memory cost ten times as much as the copy."""
        pieces, spare = self._read(), self._spare.pop() if self._spare else []
        self.before = spare if len(spare) == len(pieces) else [bytearray() for _ in pieces]
        for copy, piece in zip(self.before, pieces):
            if len(copy) == len(piece):
                memoryview(copy)[:] = piece
            else:
                copy[:] = piece

    def restore(self) -> list[str]:
        """Undo any writes since the snapshot. Returns the paths of the leaves that had changed."""
        if self.before == self._read():
            self._spare.append(self.before)
            return []
        weights = self.packed.weights()
        edited = [as_bytes(weight).clone() for weight in weights]
        targets = list(map(as_bytes, itertools.chain(*self.runs)))
        saved = torch.frombuffer(bytearray().join(self.before), dtype=torch.uint8).split(list(map(len, targets)))
        for target, values in zip(targets, saved):
            target.copy_(values)
        paths = self.packed.layout.paths
        return [path for path, weight, other in zip(paths, weights, edited) if not torch.equal(as_bytes(weight), other)]

    def _read(self) -> list[memoryview]:
        """The bytes of `runs`, in order. Small tensors are joined, and large ones are read where they are."""
        pieces = []
        for run in filter(None, self.runs):
            are_large = len(run) == 1 or sum(map(_nbytes, run)) > _SMALL * len(run)
            pieces += run if are_large else [torch.cat(run)]
        return [piece.numpy().data.cast("B") for piece in pieces if piece.numel()]


def _span(tensor: Tensor) -> int:
    """The number of bytes from a tensor's first element to its last, whatever its strides."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def _memory_of(tensor: Tensor) -> Tensor:
    """Those bytes, as a tensor of their own."""
    start = int(tensor.storage_offset()) * tensor.itemsize
    return torch.empty(0, dtype=torch.uint8, device=CPU).set_(tensor.untyped_storage(), start, (_span(tensor),), (1,))
