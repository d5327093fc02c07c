"""The second pass of an update: each partition's turn on its leaves, made ready before anything is written."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from .._base.modes import is_transformed
from .._base.tensors import constant, constants, to_device_async, widest
from .._optim_core.fused_chain import STEP
from .._optim_core.leafwise import Closure, LeafwiseUpdate, Leaves
from .._state.flat_buffer import FlatBuffer
from .._state.flat_group import FlatGroup
from .._state.packed import HALF, WEIGHTS, PackedState
from .backend import FlatBuffers, UpdateArgs
from .reference import ReferenceUpdate
from .verdict import GradCheck


class Plan:
    """An update that is ready to be written.

    The groups of a partition whose rules need whole leaves are updated here and now, out of place. All others are left
    to their engine, which fuses their turns.

    Args:
        verdict: On the gradients.
        sources: The leaf that each Polyak target follows.
        closure: For the partition of that name, if the loss can be evaluated again.
    """

    def __init__(
        self, verdict: GradCheck, sources: Mapping[int, int], closure: Callable[[str], Closure] | None
    ) -> None:
        self.verdict, self.sources, self.request = verdict, sources, verdict.request
        old = self.old = self.request.packed
        self.counts, self.unpacked_slots = dict(old.counts), dict(old.unpacked_slots)
        self.scalars = {group: dict(own) for group, own in old.scalars.items()}
        unfused = {name for name in self.request.toggles if name in old.unpacked_slots}
        self.done = {
            group: old.flat_buffers[group] for group in verdict.jobs if not unfused.isdisjoint(group.partitions)
        }

        waiting: dict[FlatGroup, list[UpdateArgs]] = {group: [] for group in verdict.jobs if group not in self.done}
        for name in self.request.toggles:
            go, gain = verdict.go(name), verdict.gain(name)
            groups = [group for group in verdict.jobs if name in group.partitions]
            if name in unfused:
                self._run_whole(name, groups, go, gain, closure and closure(name))
            for group in () if name in unfused else groups:
                update_args = self._turns(name, group, go, gain, self._reached(group))
                if group in waiting:
                    waiting[group] += update_args
                else:
                    job = ReferenceUpdate(group, list(map(verdict.grads.get, group.leaf_ids)))
                    self.done[group] = job.prepare(self.done[group], update_args)()
            self.counts[name] = old.counts[name] + go
        self.writers = {
            group: verdict.jobs[group].prepare(old.flat_buffers[group], update_args)
            for group, update_args in waiting.items()
        }

    def write(self) -> PackedState:
        flat_buffers = self.old.flat_buffers | {group: writer() for group, writer in self.writers.items()}
        flat_buffers |= {group: _own(done) for group, done in self.done.items()}
        new = self.old.replace(
            flat_buffers=flat_buffers, counts=self.counts, scalars=self.scalars, unpacked_slots=self.unpacked_slots
        )
        for name, setting in self.request.settings.items():
            if source := setting.partition.polyak_source:
                self._follow(name, self.verdict.go(source), new)
        return new

    def _reached(self, group: FlatGroup) -> Tensor:
        flags = map(self.verdict.grads.__contains__, group.leaf_ids)
        values = (True,) * len(group.leaf_ids) if self.request.step_unreached else tuple(flags)
        return constants(values, torch.bool, self.old.scalar_device)

    def _turns(self, name: str, group: FlatGroup, go: Tensor, gain: Tensor, reached: Tensor) -> list[UpdateArgs]:
        """The optimizer's turn on the reached leaves, then that of the rules after it on all of them."""
        setting, wide = self.request.settings[name], widest(self.old.scalar_device)
        partition, kept = setting.partition, self.scalars[group]
        scalars = {slot: kept[name, slot] for slot in partition.first_scalars}
        taken, leaf_go = kept[name, STEP], go & reached
        kept[name, STEP] = taken + leaf_go
        phases = [(partition.fused, 0, leaf_go, taken)]
        phases += [(partition.fused_after, len(partition.rules), go, self.old.counts[name])] if partition.after else []
        update_args = []
        for fused, first, flags, updates in phases:
            coefficients = []
            for k in range(first, first + len(fused.rules)):
                c, written = setting.coefficients(k, (updates + 1).to(wide), scalars, group.leaf_ids)
                kept |= {(name, slot): torch.where(flags, value, scalars[slot]) for slot, value in written.items()}
                coefficients.append(c)
            update_args.append(UpdateArgs(name, fused, flags, gain, coefficients))
        return update_args

    def _run_whole(self, name: str, groups: list[FlatGroup], go: Tensor, gain: Tensor, closure: Closure | None) -> None:
        found = {i: leaf for group in groups for i, leaf in zip(group.leaf_ids, self.done[group][WEIGHTS].leaves)}
        params = {i: found[i] for i in self.old.layout.members[name]}
        run = LeafwiseUpdate(
            self.request.settings[name], self.old.layout.paths, self.old.unpacked_slots[name], self.old.counts[name], go
        )
        new, _ = run.run(params, gained(self.verdict, params, gain), closure)
        self.unpacked_slots[name] = run.state
        for group in groups:
            self.done[group] = self.done[group] | {WEIGHTS: FlatBuffer(group, [new[i] for i in group.leaf_ids])}

    def _follow(self, name: str, go: Tensor, new: PackedState) -> None:
        weights, one = new.weights(), constant(1.0, widest(new.scalar_device), new.scalar_device)
        for group in (group for group in new.flat_buffers if name in group.partitions):
            job = ReferenceUpdate(
                group, [to_device_async(weights[self.sources[i]], group.device) for i in group.leaf_ids]
            )
            update_args = self._turns(name, group, go, one, constant(True, torch.bool, new.scalar_device))
            new.flat_buffers[group] = _own(job.prepare(new.flat_buffers[group], update_args)())
        self.counts[name] = self.old.counts[name] + go


def gained(verdict: GradCheck, params: Leaves, gain: Tensor) -> Leaves:
    """The gradients of these leaves, unscaled and clipped, in the dtypes of their masters."""
    grads = {}
    for i, param in params.items():
        if (grad := verdict.grads.get(i)) is not None:
            grads[i] = grad.to(param.dtype) * to_device_async(gain, param.device).to(param.dtype.to_real())
        elif verdict.request.step_unreached:
            grads[i] = torch.zeros_like(param)
    return grads


def _own(flat_buffers: FlatBuffers) -> FlatBuffers:
    """Packed again, in memory that no older state has."""
    is_fine = is_transformed()
    return {key: c if is_fine or c.flat is not None else c.copy() for key, c in flat_buffers.items() if key != HALF}
