"""The noise of stochastic rounding: a hash of the step's seed, the leaf and the element's position in it.

Every backend computes the same numbers, and none needs a generator. They must stay the same in every release.
"""

import torch
from torch import Tensor

from .._base.generators import fold_in
from .slots import BLOCK

LEAF_STRIDE = 0x9E3779B9
"""An element's counter is `seed + leaf id * LEAF_STRIDE + position`, modulo 2**32."""
_MULTIPLIER = 0x915F77F5


def int32(value: int) -> int:
    return (value + (1 << 31)) % (1 << 32) - (1 << 31)


def edit_counter(seed: int | Tensor, calls: int | Tensor, leaf_id: int) -> int:
    """The counter that rounds the user's edit of a narrow leaf, in a state with this seed and step."""
    return int32(fold_in(seed, calls, "edit", leaf_id))


def counters(row_counters: Tensor) -> Tensor:
    """Every element's counter, from that of each row's first."""
    return row_counters.unsqueeze(1) + torch.arange(BLOCK, dtype=torch.int32, device=row_counters.device)


def random_bits(counter: Tensor) -> Tensor:
    bits = counter * int32(0x9E3779B1)
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * int32(0x85EBCA6B)
    return bits ^ ((bits >> 13) & 0x7FFFF)


def uniform(bits: Tensor, number: int) -> Tensor:
    """Noise in [0, 1] for the buffer that is `number` among those of one update."""
    return (bits * int32(_MULTIPLIER ** (number + 1))).float() * 2**-32 + 0.5
