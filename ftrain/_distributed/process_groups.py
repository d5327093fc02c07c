"""The ranks that train one model, and how they make sure that they are doing the same thing."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._base.errors import listing
from .._base.tensors import CPU, as_bytes
from .._state.sharding import ShardSpec


class ProcessGroups:
    """Each axis is one dimension of a mesh, as this rank's process group along it.

    Along a data axis, ranks have different batches. Along a model axis they have one batch, and the user's DTensors
    are split.
    """

    def __init__(self, mesh: Any, shard_specs: Sequence[ShardSpec]) -> None:
        given = [shard_spec for shard_spec in shard_specs if shard_spec.given]
        inside = {
            _ranks(axis): axis for own in {shard_spec.mesh for shard_spec in given} for axis in own.get_all_groups()
        }
        asked = {_ranks(axis): axis for axis in mesh.get_all_groups()} if mesh is not None else {}
        split = {_ranks(axis) for shard_spec in given for axis in shard_spec.axes}
        self.data = [axis for ranks, axis in asked.items() if ranks not in split]
        self.model = [inside[ranks] for ranks in sorted(inside, key=_spacing) if ranks in split or ranks not in asked]
        self.axes = self.model + self.data
        self.size, self.rank = prod(map(dist.get_world_size, self.data)), _position(self.data)
        """Among those with different batches."""
        self.is_first = _position(self.axes) == 0
        self._hosts = list(map(on_host, self.axes))

    def sum(self, tensor: Tensor) -> Tensor:
        """In place, over the data axes."""
        for axis in self.data:
            dist.all_reduce(tensor, group=axis)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's vector, as the rows of a matrix."""
        rows = tensor[None]
        for axis in self.axes:
            rows, own = rows.new_empty(dist.get_world_size(axis) * len(rows), *tensor.shape), rows
            all_gather_into(rows, own, axis)
        return rows

    def broadcast(self, tensor: Tensor, but: Sequence[Any] = ()) -> Tensor:
        """A copy of the tensor as the first rank has it, along every axis `but` some."""
        copy = tensor.resolve_conj().clone(memory_format=torch.contiguous_format)
        for axis, host in zip(self.axes, self._hosts):
            if copy.numel() and _ranks(axis) not in map(_ranks, but):
                dist.broadcast(as_bytes(copy), group=host if copy.is_cpu else axis, group_src=0)
        return copy

    def leads(self, split: Sequence[Any]) -> bool:
        """Whether this rank is the first of those that hold the same piece of a leaf that is split along these axes."""
        return not any(dist.get_rank(axis) for axis in self.axes if _ranks(axis) not in map(_ranks, split))

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        """The largest of each value on any rank. It goes from host to host, so no device is waited for."""
        tensor = torch.tensor(values, dtype=torch.int64, device=CPU)
        for host in self._hosts:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group=host)
        return tensor.tolist()

    def objects(self, value: Any) -> dict[int, Any]:
        """Every rank's value, by rank."""
        found = {dist.get_rank(): value}
        for host in self._hosts:
            parts: list[Any] = [None] * dist.get_world_size(host)
            dist.all_gather_object(parts, found, group=host)
            found = {rank: own for part in parts for rank, own in part.items()}
        return dict(sorted(found.items()))

    def agree(self, facts: Mapping[str, Any], flags: Sequence[int] = (0,), details: Any = ()) -> Any:
        """Raise on every rank unless all have the same `facts` and none has failed. Gives each flag's largest value.

        Every call into ftrain that needs the other ranks begins so, with one flag. Ranks that are in different calls
        therefore meet here. `details` are the facts behind those that are digests.
        """
        own = digest(sorted(facts.items()))
        failed, high, low, *flags = self.all_reduce_max([0, own, -own, *flags])
        if failed or high != -low:
            raise _disagreement(self.objects(dict(details) | dict(facts)))
        return flags

    @contextmanager
    def together(self) -> Iterator[None]:
        """For a block that ends just before `agree`. If it raises on this rank, `agree` raises on the others."""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            if not isinstance(error, RanksDisagree | RankInterrupted):
                self.give_up(error, 1)
            raise

    def give_up(self, error: BaseException, flags: int, first: Callable[[], None] | None = None) -> None:
        """Take part in the others' `agree`, which has this many flags, as a rank that has failed."""
        try:
            if first:
                first()
            self.all_reduce_max([1, 0, 0, *[0] * flags])
            self.objects(f"{type(error).__name__}: {error}")
        except RuntimeError:
            error.add_note("The other ranks could not be told of this. One of them may have died.")


class RanksDisagree(RuntimeError):
    """Raised on every rank at once, so the process groups stay usable."""


class RankInterrupted(KeyboardInterrupt):
    """Another rank got a Ctrl-C. This one gets it too, so that all run the same handler."""


def digest(value: Any) -> int:
    """The same in every process, unlike `hash`."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest())


def all_gather_into(rows: Tensor, own: Tensor, axis: Any) -> None:
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(rows.view(-1), own.reshape(-1), group=axis)


@cache
def on_host(axis: Any) -> Any:
    """A group of the same ranks that takes CPU tensors."""
    if "gloo" in dist.get_backend_config(axis):
        return axis
    return dist.new_group(list(_ranks(axis)), backend="gloo", use_local_synchronization=True)


@cache
def _ranks(axis: Any) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(axis))


def _spacing(ranks: tuple[int, ...]) -> int:
    """Orders the axes of a mesh alike on every rank."""
    return ranks[-1] - ranks[0]


def _position(axes: Sequence[Any]) -> int:
    position = 0
    for axis in axes:
        position = position * dist.get_world_size(axis) + dist.get_rank(axis)
    return position


def _disagreement(said: dict[int, Any]) -> BaseException:
    for rank, facts in said.items():
        if isinstance(facts, str) and facts.startswith("KeyboardInterrupt:"):
            return RankInterrupted(f"Rank {rank} was interrupted. Every rank has stopped there, and keeps its state.")
        if isinstance(facts, str):
            return RanksDisagree(f"Rank {rank} raised {facts}\nEvery rank has stopped there, and keeps its state.")
    (first, expected), *others = said.items()
    rank, facts = next((rank, facts) for rank, facts in others if facts != expected)
    topics = [topic for topic in expected | facts if expected.get(topic) != facts.get(topic)]
    topic = "the call" if "the call" in topics else topics[0]
    return RanksDisagree(
        f"The ranks disagree on {topic}: rank {first} has {expected.get(topic, 'none')}, and rank {rank} has "
        f"{facts.get(topic, 'none')}."
        + (f" They also differ in {listing(topics[1:])}." if topic != "the call" and topics[1:] else "")
        + " Every rank must make the same calls in the same order, with the same structure, `active` and `hyper`. A "
        "rank with nothing to add returns None from its loss."
    )
