"""The second pass of an update: each partition's turn on its leaves, made ready before anything is written."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from .. import _torch
from .._state.column import Column
from .._state.contents import HALF, WEIGHTS, Contents
from .._state.group import Group
from .._tensors import constant, constants, send, widest
from ..optim._leafwise import Closure, Leaves, Pass
from ..optim._maths import STEP
from .job import Columns, Turn
from .reference import ReferenceJob
from .verdict import Verdict


class Plan:
    """An update that is ready to be written.

    The groups of a partition whose rules need whole leaves are updated here and now, out of place. All others are left
    to their engine, which fuses their turns.

    Args:
        verdict: On the gradients.
        sources: The leaf that each Polyak target follows.
        closure: For the partition of that name, if the loss can be evaluated again.
    """

    def __init__(self, verdict: Verdict, sources: Mapping[int, int], closure: Callable[[str], Closure] | None) -> None:
        self.verdict, self.sources, self.request = verdict, sources, verdict.request
        old = self.old = self.request.contents
        self.counts, self.loose = dict(old.counts), dict(old.loose)
        self.scalars = {group: dict(own) for group, own in old.scalars.items()}
        unfused = {name for name in self.request.toggles if name in old.loose}
        self.done = {group: old.columns[group] for group in verdict.jobs if not unfused.isdisjoint(group.parts)}

        waiting: dict[Group, list[Turn]] = {group: [] for group in verdict.jobs if group not in self.done}
        for name in self.request.toggles:
            go, gain = verdict.go(name), verdict.gain(name)
            groups = [group for group in verdict.jobs if name in group.parts]
            if name in unfused:
                self._run_whole(name, groups, go, gain, closure and closure(name))
            for group in () if name in unfused else groups:
                turns = self._turns(name, group, go, gain, self._reached(group))
                if group in waiting:
                    waiting[group] += turns
                else:
                    job = ReferenceJob(group, list(map(verdict.grads.get, group.numbers)))
                    self.done[group] = job.prepare(self.done[group], turns)()
            self.counts[name] = old.counts[name] + go
        self.writers = {
            group: verdict.jobs[group].prepare(old.columns[group], turns) for group, turns in waiting.items()
        }

    def write(self) -> Contents:
        columns = self.old.columns | {group: writer() for group, writer in self.writers.items()}
        columns |= {group: _own(done) for group, done in self.done.items()}
        new = self.old.but(columns=columns, counts=self.counts, scalars=self.scalars, loose=self.loose)
        for name, setting in self.request.settings.items():
            if source := setting.part.follows:
                self._follow(name, self.verdict.go(source), new)
        return new

    def _reached(self, group: Group) -> Tensor:
        flags = map(self.verdict.grads.__contains__, group.numbers)
        values = (True,) * len(group.numbers) if self.request.step_unreached else tuple(flags)
        return constants(values, torch.bool, self.old.home)

    def _turns(self, name: str, group: Group, go: Tensor, gain: Tensor, reached: Tensor) -> list[Turn]:
        """The optimizer's turn on the reached leaves, then that of the rules after it on all of them."""
        setting, wide = self.request.settings[name], widest(self.old.home)
        part, kept = setting.part, self.scalars[group]
        scalars = {slot: kept[name, slot] for slot in part.first_scalars}
        taken, leaf_go = kept[name, STEP], go & reached
        kept[name, STEP] = taken + leaf_go
        phases = [(part.maths, 0, leaf_go, taken)]
        phases += [(part.after_maths, len(part.rules), go, self.old.counts[name])] if part.after else []
        turns = []
        for maths, first, flags, updates in phases:
            coefficients = []
            for k in range(first, first + len(maths.rules)):
                c, written = setting.coefficients(k, (updates + 1).to(wide), scalars, group.numbers)
                kept |= {(name, slot): torch.where(flags, value, scalars[slot]) for slot, value in written.items()}
                coefficients.append(c)
            turns.append(Turn(name, maths, flags, gain, coefficients))
        return turns

    def _run_whole(self, name: str, groups: list[Group], go: Tensor, gain: Tensor, closure: Closure | None) -> None:
        found = {i: leaf for group in groups for i, leaf in zip(group.numbers, self.done[group][WEIGHTS].leaves)}
        params = {i: found[i] for i in self.old.layout.members[name]}
        run = Pass(self.request.settings[name], self.old.layout.paths, self.old.loose[name], self.old.counts[name], go)
        new, _ = run.run(params, gained(self.verdict, params, gain), closure)
        self.loose[name] = run.state
        for group in groups:
            self.done[group] = self.done[group] | {WEIGHTS: Column(group, [new[i] for i in group.numbers])}

    def _follow(self, name: str, go: Tensor, new: Contents) -> None:
        weights, one = new.weights(), constant(1.0, widest(new.home), new.home)
        for group in (group for group in new.columns if name in group.parts):
            job = ReferenceJob(group, [send(weights[self.sources[i]], group.device) for i in group.numbers])
            turns = self._turns(name, group, go, one, constant(True, torch.bool, new.home))
            new.columns[group] = _own(job.prepare(new.columns[group], turns)())
        self.counts[name] = self.old.counts[name] + go


def gained(verdict: Verdict, params: Leaves, gain: Tensor) -> Leaves:
    """The gradients of these leaves, unscaled and clipped, in the dtypes of their masters."""
    grads = {}
    for i, param in params.items():
        if (grad := verdict.grads.get(i)) is not None:
            grads[i] = grad.to(param.dtype) * send(gain, param.device).to(param.dtype.to_real())
        elif verdict.request.step_unreached:
            grads[i] = torch.zeros_like(param)
    return grads


def _own(columns: Columns) -> Columns:
    """Packed again, in memory that no older state has."""
    is_fine = _torch.transform_level() > 0
    return {key: c if is_fine or c.flat is not None else c.copy() for key, c in columns.items() if key != HALF}
