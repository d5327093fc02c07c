"""`LeafBatch`: adjacent leaves of one shape in a group, which a rule can take as one tensor."""

import weakref
from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from .._state.flat_group import FlatGroup
from .._state.slots import BLOCK

MOST_VALUES = {"cpu": 1 << 17, "other": 1 << 25}
"""The size of a batch, unless one leaf is larger. It keeps a rule's temporaries in a CPU's cache, and bounds them on an
accelerator."""


class LeafBatch:
    """The leaves at `positions` in a group, as real tensors along a new first dimension.

    A batch of one leaf has no such dimension, so a rule sees that leaf as it would without batching.
    """

    def __init__(self, group: FlatGroup, positions: range) -> None:
        leaf, start, end = group.leaves[positions[0]], group.offsets[positions.start], group.offsets[positions.stop]
        self.positions, self.size = slice(positions.start, positions.stop), len(positions)
        self.rows, self.is_padded = slice(start // BLOCK, end // BLOCK), leaf.size % BLOCK > 0
        self.leaf_shape, strides, self._order = leaf.shape, leaf.strides, leaf.order
        if group.is_complex:
            self.leaf_shape, strides = (*leaf.shape, 2), (*(2 * stride for stride in strides), 1)
            self._order = leaf.order and (*leaf.order, len(leaf.shape))
        self.leaf_values, self._strides = leaf.size, strides
        self._geometry = (self.leaf_shape, strides, start)
        if self.size > 1:
            self._geometry = ((self.size, *self.leaf_shape), ((end - start) // self.size, *strides), start)

    def view(self, flat: Tensor) -> Tensor:
        """The batch's part of one of the group's flat buffers."""
        return flat.as_strided(*self._geometry)

    def stack(self, tensors: Sequence[Tensor]) -> Tensor:
        """Join a tensor for each leaf. Those shaped like the leaves take their memory format, such as channels last."""
        if self.size == 1:
            return tensors[0]
        if not (order := self._order) or tensors[0].shape != self.leaf_shape:
            return torch.stack(list(tensors))
        stacked = torch.stack([tensor.permute(order) for tensor in tensors])
        return stacked.movedim(tuple(range(1, stacked.ndim)), tuple(dim + 1 for dim in order))

    def unstack(self, tensor: Tensor) -> Sequence[Tensor]:
        return tensor.unbind() if self.size > 1 else (tensor,)

    def as_rows(self, tensor: Tensor) -> Tensor:
        """A tensor shaped like a leaf without padding, laid out as that leaf is in a flat buffer."""
        return (tensor.permute(self._order) if self._order else tensor).resolve_neg().contiguous().view(-1, BLOCK)

    def from_rows(self, rows: Tensor) -> Tensor:
        return rows.as_strided(self.leaf_shape, self._strides)

    def select(self, vector: Tensor) -> Tensor:
        """The batch's part of a vector with a number for each leaf of the group. A 0-d tensor holds for them all."""
        return vector[self.positions if self.size > 1 else self.positions.start] if vector.ndim else vector

    def broadcast(self, selected: Tensor, like: Tensor) -> Tensor:
        """Reshape a result of `select` to broadcast against a result of `stack`."""
        return selected.view(-1, *[1] * (like.ndim - 1)) if selected.ndim else selected


_batches: weakref.WeakKeyDictionary[FlatGroup, list[LeafBatch]] = weakref.WeakKeyDictionary()


def batches_of(group: FlatGroup) -> list[LeafBatch]:
    """The group's leaves in batches. They depend only on the layout, not on which leaves have gradients."""
    if (batches := _batches.get(group)) is None:
        most, leaves, batches = MOST_VALUES["cpu" if group.device_type == "cpu" else "other"], group.leaves, []
        for _, alike in groupby(range(len(leaves)), lambda k: (leaves[k].shape, leaves[k].strides)):
            run = list(alike)
            size = max(1, most // values) if (values := leaves[run[0]].size) else 1
            batches += [LeafBatch(group, range(k, min(k + size, run[-1] + 1))) for k in run[::size]]
        _batches[group] = batches
    return batches
