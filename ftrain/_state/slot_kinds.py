"""The kind of each slot of a partition: what its rule declares, or else what a trial of the rule shows."""

import weakref
from collections.abc import Iterable, Mapping
from typing import get_args

import torch
from torch import Tensor

from .._base import internals
from .._base.errors import listing
from .._base.modes import step_modes
from .._base.tensors import CPU
from .._optim_core.fused_chain import in_state
from .._optim_core.hyper_values import HyperValues
from .._optim_core.resolved import Partition, ResolvedSpec
from .._optim_core.stage import SlotKind, Slots, Stage
from .codecs import SIGNED, SQUARES
from .slots import BLOCK, SlotSpec

_SPECS = {"signed": SlotSpec.of(SIGNED), "squares": SlotSpec.of(SQUARES)}
_STEPS = 64
_known: weakref.WeakKeyDictionary[Partition, dict[str, SlotKind]] = weakref.WeakKeyDictionary()


def slot_kinds(partition: Partition) -> dict[str, SlotKind]:
    """By the slot's name in `opt_state`. The partition's rules must be elementwise."""
    if partition not in _known:
        with internals.outside_transforms(), step_modes(), CPU, torch.no_grad(), torch.random.fork_rng(devices=[]):
            by_rule = [(prefix, _kinds_of(rule)) for prefix, rule in partition.prefixed]
        _known[partition] = {in_state(prefix, name): kind for prefix, kinds in by_rule for name, kind in kinds.items()}
    return _known[partition]


def _kinds_of(rule: Stage) -> dict[str, SlotKind]:
    names, declared = list(rule.slots(torch.zeros(1, 1, dtype=torch.float32))), _declared(rule)
    if type(rule).__module__.startswith("ftrain."):
        return {name: declared[name] for name in names}
    if "slot_kinds" in vars(type(rule)) and (strangers := declared.keys() - set(names)) == declared.keys() != set():
        raise TypeError(f"{rule._kind()}.slot_kinds names {listing(sorted(strangers))}, but its slots are {names}.")
    if not names:
        return {}
    trial = _Trial(rule)
    guessed = trial.guess()
    for name in (name for name in trial.negative if declared.get(name) == "squares"):
        raise TypeError(f'{rule._kind()}.slot_kinds calls {name!r} "squares", but it can be negative. Say "signed".')
    kinds = {name: declared.get(name, guessed[name]) for name in names}
    is_trusted = declared.keys() >= set(names) or trial.follows_wide(kinds)
    return kinds if is_trusted else {name: declared.get(name, "wide") for name in names}


def _declared(rule: Stage) -> Mapping[str, SlotKind]:
    """A subclass with its own `apply` may use an inherited slot for anything, so it inherits only the wide kinds."""
    declared = rule.slot_kinds()
    if not isinstance(declared, Mapping) or any(kind not in get_args(SlotKind) for kind in declared.values()):
        raise TypeError(
            f"{rule._kind()}.slot_kinds must give a dict from a slot's name to one of {listing(get_args(SlotKind))}, "
            f"not {declared!r}."
        )
    nearest = next(vars(cls) for cls in type(rule).__mro__ if vars(cls).keys() & {"apply", "slot_kinds"})
    return declared if "slot_kinds" in nearest else {n: kind for n, kind in declared.items() if kind not in _SPECS}


class _Trial:
    """Runs one rule on a few rows of made-up gradients."""

    def __init__(self, rule: Stage) -> None:
        self.rule, self.generator = rule, torch.Generator().manual_seed(0)
        partition = Partition(after=(rule,)) if rule.role == "weights" else Partition(rules=(rule,))
        hyper = HyperValues.at(ResolvedSpec((partition,)), partition.name, torch.tensor(1))
        if isinstance(hyper.values[0].get("lr"), Tensor):  # a warm-up's may be zero
            hyper.values[0]["lr"] = torch.tensor(1e-3, dtype=torch.float64)
        scalars = {name: torch.tensor(value, dtype=torch.float64) for name, value in partition.first_scalars.items()}
        self.coefficients = []
        for step in torch.arange(1, 2 * _STEPS + 1, dtype=torch.float64):
            c, moved = hyper.coefficients(0, step, scalars, 0)
            self.coefficients.append({name: value.float() for name, value in c.items()})
            scalars |= moved
        self.negative: list[str] = []
        """The slots that `guess` saw below zero."""

    def guess(self) -> dict[str, SlotKind]:
        """Give the rule `g`, `-g` and `4 * g` at zero weights, and no gradient at weights of 1. Then give it zeros.

        A signed slot follows the gradient's sign and forgets it soon. Rounding errors would pile up in a longer memory.
        """
        factors, param = self._column([1, -1, 4, 0]), self._column([0, 0, 0, 1]).repeat(1, BLOCK)
        grads = factors * self._normal(_STEPS, 1, BLOCK)
        warm = self._run(grads, param, {})[1]
        cold = self._run([*grads, *torch.zeros_like(grads)], param, {})[1]
        self.negative = [name for name, slot in warm.items() if (slot < 0).any()]
        kinds: dict[str, SlotKind] = dict.fromkeys(warm, "wide")
        for name, slot in warm.items():
            size, _, larger, from_weights = slot.norm(dim=1)
            if not from_weights < 0.5 * size:
                continue
            if (slot[0] + slot[1]).norm() < 1e-3 * size and cold[name][0].norm() < 0.6 * size:
                kinds[name] = "signed"
            elif (slot[0] - slot[1]).norm() < 1e-3 * size and larger > 3 * size and name not in self.negative:
                kinds[name] = "squares"
        return kinds

    def follows_wide(self, kinds: Mapping[str, SlotKind]) -> bool:
        """Whether 8-bit slots give about the same steps. A rule that subtracts one slot from another may not."""
        grads = self._normal(2 * _STEPS, 4, BLOCK)
        grads[:, 1] = 0.02 * grads[:, 1] + grads[0, 0]  # steady
        grads[_STEPS:, 2] = 0  # vanishing
        grads[:, 3] *= torch.logspace(-9, 0, BLOCK, dtype=torch.float32)  # far smaller than their neighbours
        specs = {name: _SPECS[kind] for name, kind in kinds.items() if kind in _SPECS}
        steady = grads[:_STEPS, 1:2]
        return self._agree(grads, specs, None) and self._agree(steady, specs, self._settled(steady.mean(0)))

    def _agree(self, grads: Tensor, specs: Mapping[str, SlotSpec], slots: Slots | None) -> bool:
        wide, narrow = (self._run(grads, torch.zeros_like(grads[0]), each, slots)[0] for each in ({}, specs))
        is_bounded = narrow.abs().amax((0, 2)) <= 3 * wide.abs().amax((0, 2))
        is_close = (narrow - wide).sum(0).norm(dim=1) <= 0.25 * wide.sum(0).norm(dim=1)
        return bool(is_bounded.all() and is_close[:3].all())

    def _settled(self, grad: Tensor) -> Slots:
        """Where a constant gradient takes the slots, however long their memory, by Aitken's extrapolation."""
        grad, history = grad.double(), [self.rule.slots(param := torch.zeros_like(grad, dtype=torch.float64))]
        for _ in range(_STEPS):
            history.append(
                self.rule.apply(grad, param, history[-1], {n: c.double() for n, c in self.coefficients[-1].items()})[1]
            )
        settled = {}
        for name, last in history[-1].items():
            change = last - history[-2][name]
            ratio = change / (history[-2][name] - history[-3][name])
            converges = (ratio > 0) & (ratio < 1 - 1e-7)
            settled[name] = torch.where(converges, last + change * ratio / (1 - ratio), last).float()
        return settled

    def _run(
        self, grads: Iterable[Tensor], param: Tensor, specs: Mapping[str, SlotSpec], slots: Slots | None = None
    ) -> tuple[Tensor, Mapping[str, Tensor]]:
        """Each step's update and the last slots, with the weights held at `param` and the slots in `specs` rounded."""
        slots, updates = slots or self.rule.slots(param), []
        for grad, c in zip(grads, self.coefficients):
            for name, spec in specs.items():
                noise = torch.rand(param.shape, generator=self.generator, dtype=torch.float32)
                slots = {**slots, name: spec.decode(spec.encode(slots[name], noise))}
            value, slots = self.rule.apply(grad, param, slots, c)
            updates.append(value if self.rule.role == "gradient" else value - param)
        return torch.stack(updates), slots

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32)

    @staticmethod
    def _column(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32).unsqueeze(1)
