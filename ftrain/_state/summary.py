"""Prints a state from its layout and a few scalars. Reading a field would expose views, and cost a step a copy."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from math import prod
from typing import Any

from torch import Tensor

from .. import tree
from .._base.errors import describe
from .._display.outline import outline
from .._display.short_repr import clipped, dtype_name, read, shape_name, short_repr, some
from .._display.tables import Table, number
from .._optim_core.fused_chain import COUNT, STEP
from .flat_group import Leaf
from .layout import Layout
from .packed import PackedState
from .sharding import to_local
from .slots import HALF, WEIGHTS, Key

PARTITIONS = 10
LINES = 20
"""The most rows in the table of leaves, divided among the partitions."""
FROZEN = "(frozen)"


@dataclass(frozen=True)
class Summary:
    layout: Layout
    packed: PackedState | None
    named: Mapping[str, Any]
    """The fields that override `packed`. After a `tree.map` or an edit they may hold anything."""

    def tables(self) -> list[Table]:
        counted = {"updates", "leaves", "values", "weights", "slots"}
        heads = ["partition", "optimizer", "updates", "leaves", "values", "weights", "slots"]
        partitions = Table(self._title(), heads, list(self._partitions()), list(self._notes()), counted)
        has_copies = any(leaf.half for leaf in self.layout.leaves)
        shown = [True] * 6 + [has_copies, self.layout.is_narrow and self.packed is not None]
        heads = list(compress(["partition", "path", "leaves", "shape", "values", "dtype", "copy", "narrow"], shown))
        rows = [tuple(compress(row, shown)) for row in self._leaves()]
        return [partitions, Table("Leaves", heads, rows, [*self._ties(), *self._misfits()], counted)]

    @cached_property
    def _calls(self) -> Any:
        return self.named["step"] if "step" in self.named or not self.packed else self.packed.calls

    @cached_property
    def _stack(self) -> tuple[int, ...]:
        return tuple(self._calls.shape) if isinstance(self._calls, Tensor) else ()

    def _title(self) -> str:
        if self.packed:
            devices = set(self.packed.devices)
        else:
            devices = {tensor.device for tensor in _tensors(self.named["params"])}
        where = f", on {some(sorted(map(str, devices)), len(devices))}" * bool(devices)
        kind = f"TrainState, a stack of {shape_name(self._stack)}," if self._stack else "TrainState"
        return f"{kind} at step {_span(self._calls)}{where}"

    def _partitions(self) -> Iterator[tuple[str, ...]]:
        for label, names, members in self._sections():
            optimizers = list(dict.fromkeys(self.layout.optimizers.get(name, "") for name in names))
            yield (
                label,
                some(optimizers, len(optimizers), 2),
                _span(self._count(names[0])) if len(names) == 1 else "",
                f"{len(members):,}",
                f"{self._values(members):,}",
                _size(self._bytes(members)),
                _size(sum(map(self._slot_bytes, names))) if names else "",
            )

    def _sections(self) -> list[tuple[str, Sequence[str], Sequence[int]]]:
        """The label, the partitions and the leaves of each row."""
        layout, names = self.layout, list(self.layout.members)
        shown, rest = (names, []) if len(names) <= PARTITIONS else (names[: PARTITIONS - 1], names[PARTITIONS - 1 :])
        sections: list[Any] = [(clipped(name, 32), [name], layout.members[name]) for name in shown]
        if rest:
            sections.append((f"... {len(rest):,} more", rest, layout.union(rest)))
        return sections + [(FROZEN, [], layout.frozen)] * bool(layout.frozen)

    def _leaves(self) -> Iterator[tuple[str, ...]]:
        sections = self._sections()
        shares = _shares([len(members) for _, _, members in sections], LINES)
        for (label, _, members), share in zip(sections, shares):
            paths = [self.layout.paths[i] for i in members]
            kinds = [(x.full_shape, x.dtype, x.half, x.narrow) for x in (self.layout.leaves[i] for i in members)]
            for k, line in enumerate(outline(paths, [self._values([i]) for i in members], share, kinds)):
                leaf_ids = [members[position] for position in line.members]
                leaves = [self.layout.leaves[i] for i in leaf_ids]
                shapes = {leaf.full_shape for leaf in leaves}
                copies = Counter(dtype_name(leaf.half) for leaf in leaves if leaf.half)
                yield (
                    "" if k else label,
                    clipped(line.pattern, 80) or "(the tensor)",
                    f"{len(leaves):,}",
                    shape_name(shapes.pop()) if len(shapes) == 1 else "various",
                    f"{self._values(leaf_ids):,}",
                    ", ".join(dict.fromkeys(dtype_name(leaf.dtype) for leaf in leaves)),
                    ", ".join(name if n == len(leaves) else f"{n:,} in {name}" for name, n in copies.items()),
                    _widths(leaves),
                )

    def _notes(self) -> Iterator[str]:
        layout, packed = self.layout, self.packed
        flat_buffers = packed.flat_buffers if packed else {}
        copied = [
            leaf for group, group_buffers in flat_buffers.items() if HALF in group_buffers for leaf in group.leaves
        ]
        buffers = self.named["buffers"] if "buffers" in self.named or not packed else packed.buffers
        held = {
            "weights": self._bytes(range(len(layout.leaves))),
            "slots": sum(map(self._slot_bytes, layout.members)),
            "low-precision copy": sum(leaf.size * leaf.half.itemsize for leaf in copied if leaf.half),
            "buffers": self._pytree_bytes(buffers),
            "float32 copies that were read": self._decoded_bytes(),
        }
        whose = " of each member" * bool(self._stack) + " on this rank" * bool(layout.shard_specs)
        breakdown = ", ".join(f"{kind} {_size(size)}" for kind, size in held.items() if size)
        yield f"memory{whose}: {_size(sum(held.values()))}" + f" ({breakdown})" * bool(breakdown)
        if layout.shard_specs:
            ranks = max(shard_spec.mesh.size() for shard_spec in layout.shard_specs.values())
            yield (
                f"sharded: {len(layout.shard_specs):,} of {len(layout.leaves):,} leaves, on a mesh of {ranks} ranks. "
                "Shapes and values are of whole leaves, and bytes of this rank's shards."
            )
        for key in layout.losses[:PARTITIONS]:
            scale, skips = self._scale(key)
            text = f"{_span(scale)}, {'dynamic' if key in layout.dynamic_losses else 'static'}"
            text += f"; skipped in a row: {skips}" * (skips != "0")
            if text != "1, static":
                yield f"loss scale{'' if key is None else f' for {short_repr(key)}'}: {text}"
        if len(layout.losses) > PARTITIONS:
            yield f"... and {len(layout.losses) - PARTITIONS:,} more losses"

    def _ties(self) -> Iterator[str]:
        index, partitions_of = self.layout.model.index, self.layout.partitions_of
        if tied := [names for names in index.names if len(names) > 1]:
            for names in tied[:3]:
                yield f"tied: {some((clipped(name, 64) for name in names), len(names), 3, ' = ')}"
            yield from [f"... and {len(tied) - 3:,} more tied leaves"] * (len(tied) > 3)
        if shared := [index.paths[i] for i, partitions in partitions_of.items() if len(partitions) > 1]:
            patterns = [clipped(line.pattern, 80) for line in outline(shared, [1] * len(shared), 3)]
            yield f"in several partitions: {', '.join(patterns)}"

    def _misfits(self) -> Iterator[str]:
        """Notes on `params` that no longer match the layout's leaves, after a `tree.map` or an assignment."""
        if "params" not in self.named:
            return
        index, leaves = self.layout.model.index, self.layout.leaves
        try:
            values = index.flatten_with_ties(self.named["params"], "params")
        except ValueError:
            yield "params no longer has these paths"
            return
        unlike = {
            index.paths[i]: value
            for i, value in zip(index.positions, values)
            if not isinstance(value, Tensor)
            or (value.shape, value.dtype) != ((*self._stack, *leaves[i].full_shape), leaves[i].dtype)
        }
        if unlike:
            faults = (f"{short_repr(path)} is {describe(value)}" for path, value in unlike.items())
            yield f"params no longer fits this table: {some(faults, len(unlike), 1)}"

    def _values(self, members: Iterable[int]) -> int:
        return sum(prod(self.layout.leaves[i].full_shape) for i in members)

    def _bytes(self, members: Iterable[int], key: Key = WEIGHTS) -> int:
        """The bytes of these leaves' weights, or of one of their slots. An unflattened state holds none narrow."""
        total = 0.0
        for leaf in (self.layout.leaves[i] for i in members):
            spec = dict(leaf.narrow).get(key) if self.packed else None
            total += prod(leaf.shape) * (spec.bytes_per_value if spec else leaf.dtype.itemsize)
        return round(total)

    def _decoded_bytes(self) -> int:
        narrow = [(key, leaf) for leaf in self.layout.leaves for key, _ in leaf.narrow] if self.packed else []
        return sum(4 * leaf.size for key, leaf in narrow if ("params" if key == WEIGHTS else "opt_state") in self.named)

    def _slot_bytes(self, name: str) -> int:
        storage = self.layout.storage[name]
        if not storage.unfused_rules:
            return sum(self._bytes(self.layout.members[name], (name, slot)) for slot in storage.slots)
        if "opt_state" in self.named or not self.packed:
            slots = _at(self.named, "opt_state", name) or {}
        else:
            slots = self.packed.unpacked_slots[name]
        return self._pytree_bytes([slots[slot] for slot in slots if slot not in (COUNT, STEP)])

    def _pytree_bytes(self, pytree: Any) -> int:
        """The bytes of a pytree's tensors, per member if the state is a stack."""
        return sum(to_local(t).numel() * t.element_size() for t in _tensors(pytree)) // max(1, prod(self._stack))

    def _count(self, name: str) -> Any:
        if "opt_state" in self.named or not self.packed:
            return _at(self.named, "opt_state", name, COUNT)
        return self.packed.counts[name]

    def _scale(self, key: Any) -> tuple[Any, str]:
        state, path = self.packed and self.packed.scales[key], [] if key is None else [key]
        scale = state.scale if state and "loss_scale" not in self.named else _at(self.named, "loss_scale", *path)
        if state and "scale_counters" not in self.named:
            skips = state.skipped_in_a_row
        else:
            skips = _at(self.named, "scale_counters", *path, "skipped_in_a_row")
        return scale, "0" if read(skips) is None else _span(skips)


def _widths(leaves: Sequence[Leaf]) -> str:
    """Which buffers of these leaves are narrow, as in "24-bit weights; 8-bit exp_avg, exp_avg_sq"."""
    by_bits: dict[int, dict[str, None]] = {}
    for (_, name), spec in (pair for leaf in leaves for pair in leaf.narrow):
        by_bits.setdefault(spec.bits, {})[name] = None
    text = "; ".join(f"{bits}-bit {', '.join(names)}" for bits, names in by_bits.items())
    count = sum(bool(leaf.narrow) for leaf in leaves)
    return f"{count:,} with {text}" if 0 < count < len(leaves) else text


def _at(value: Any, *keys: Any) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _tensors(pytree: Any) -> list[Tensor]:
    return [leaf for leaf in tree.leaves(pytree) if isinstance(leaf, Tensor)]


def _span(value: Any) -> str:
    """Format a number, or the range of values over a stack's members."""
    found = tree.leaves(value if isinstance(value, int | float) else read(value))
    if not found or any(isinstance(item, complex) for item in found):
        return "?"
    ends = dict.fromkeys(f"{end:,}" if isinstance(end, int) else number(end) for end in (min(found), max(found)))
    return " to ".join(ends)


def _shares(needs: Sequence[int], total: int) -> list[int]:
    """Divide `total` equally, giving no entry more than its need and passing the surplus to the others."""
    shares = [0] * len(needs)
    for served, k in enumerate(sorted(range(len(needs)), key=lambda k: needs[k])):
        shares[k] = min(needs[k], (total - sum(shares)) // (len(needs) - served))
    return shares


def _size(count: int) -> str:
    power = min(4, max(0, count.bit_length() - 1) // 10)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count} B"
