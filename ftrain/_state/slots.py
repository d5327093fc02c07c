"""The keys of a group's flat buffers, and how each buffer is stored."""

from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

Key: TypeAlias = tuple[str, str]
"""A partition and the name of one of its slots, or one of the two keys below."""
WEIGHTS: Key = ("", "weights")
HALF: Key = ("", "half")
"""The low-precision copy of the weights. It is a cache, and may be missing."""


@dataclass(frozen=True)
class Cast:
    """The codec of a buffer that holds each value by itself, rounded to nearest."""

    def decode(self, stored: Tensor, dtype: torch.dtype) -> Tensor:
        return stored if stored.dtype == dtype else stored.to(dtype)

    def encode(self, values: Tensor, out: Tensor) -> None:
        out.copy_(values)


@dataclass(frozen=True)
class SlotSpec:
    """How a flat buffer is stored. The update decodes each buffer to its group's dtype, and encodes the result."""

    dtype: torch.dtype
    codec: Cast = Cast()
