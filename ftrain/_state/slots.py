"""The keys of a group's flat buffers, and how each buffer is stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from .codecs import SMALLEST_SCALE, Codec, Companded, Corrected, Noise

BLOCK = 128
"""Elements per row. Each leaf is padded to whole rows, so per-leaf flags and step counts can be applied by row."""

Key: TypeAlias = tuple[str, str]
"""A partition and the name of one of its slots, or one of the two keys below."""
WEIGHTS: Key = ("", "weights")
HALF: Key = ("", "half")
"""The low-precision copy of wide weights. It is a cache, and may be missing. Narrow weights contain theirs."""


@dataclass(frozen=True)
class SlotSpec:
    """How a flat buffer is stored: as it is, or with a codec, as one or two narrow parts that have the same rows."""

    dtype: torch.dtype
    """That of the first part."""
    codec: Codec | None = None

    @classmethod
    def of(cls, codec: Codec) -> "SlotSpec":
        return cls(codec.dtype, codec)

    @property
    def parts(self) -> list[tuple[torch.dtype, int]]:
        """The dtype and the row width of each part."""
        if isinstance(self.codec, Companded):
            return [(self.dtype, BLOCK), (torch.float32, 1)]
        return [(self.dtype, BLOCK), (torch.int8, BLOCK)][: 1 + isinstance(self.codec, Corrected)]

    @property
    def bytes_per_value(self) -> float:
        return sum(dtype.itemsize * width for dtype, width in self.parts) / BLOCK

    @property
    def bits(self) -> int:
        """The width that a `Policy` names, which leaves out the rows' scales."""
        return 8 * int(self.bytes_per_value)

    def decode(self, parts: Sequence[Tensor]) -> Tensor:
        return parts[0] if self.codec is None else self.codec.decode(*[part.float() for part in parts])

    def encode(self, rows: Tensor, noise: Noise) -> list[Tensor]:
        """The numbers of each part, in the dtype of `rows`. The padding counts in a row's scale, and must be zero."""
        if isinstance(self.codec, Companded):
            scale = rows.abs().amax(1, keepdim=True).clamp(min=SMALLEST_SCALE)
            return [*self.codec.encode(rows, noise, scale.reciprocal()), scale]
        return [rows] if self.codec is None else list(self.codec.encode(rows, noise))
