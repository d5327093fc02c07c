"""Which weights and slots a `Policy` stores narrow."""

from collections.abc import Mapping
from math import prod

import torch

from .._base.precision import Policy, is_narrow
from .._optim_core.resolved import ResolvedSpec
from .._optim_core.stage import SlotKind
from .codecs import SIGNED, SQUARES, Codec, Corrected, Rounded
from .flat_group import Leaf
from .slot_kinds import slot_kinds
from .slots import WEIGHTS, Key, SlotSpec

SMALLEST = 4096
"""A leaf with fewer values stays wide. Such leaves take little memory, and are often the most sensitive."""

_SLOT_CODECS: Mapping[tuple[int, SlotKind], Codec] = {
    (16, "signed"): Rounded(torch.bfloat16),
    (16, "squares"): Rounded(torch.bfloat16),
    (8, "signed"): SIGNED,
    (8, "squares"): SQUARES,
}


def narrow_specs(
    policy: Policy, resolved: ResolvedSpec, leaf: Leaf, partitions: tuple[str, ...]
) -> tuple[tuple[Key, SlotSpec], ...]:
    """The value of `Leaf.narrow` for a leaf in `partitions`. A rule that needs whole leaves keeps all of it wide."""
    if not is_narrow(policy) or leaf.dtype != torch.float32 or prod(leaf.full_shape) < SMALLEST:
        return ()
    if any(resolved.kept[name].storage.unfused_rules for name in partitions):
        return ()
    codecs: dict[Key, Codec] = {}
    if leaf.half and partitions and policy.master_bits < 32:
        codecs[WEIGHTS] = Corrected(leaf.half) if policy.master_bits == 24 else Rounded(leaf.half)
    for name in partitions if policy.slot_bits < 32 else ():
        for slot, kind in slot_kinds(resolved.kept[name]).items():
            if codec := _SLOT_CODECS.get((policy.slot_bits, kind)):
                codecs[name, slot] = codec
    return tuple((key, SlotSpec.of(codec)) for key, codec in codecs.items())
