"""Runs a partition on whole leaves, with its state as the named tree that `opt_state[partition]` shows.

optax's protocol runs every partition so. A step does for those whose rules can't be fused.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._base.tensors import real, to_device_async, widest
from .controls import HyperValues
from .fused_chain import STEP, in_rule, in_state
from .resolved import Partition

Leaves: TypeAlias = dict[int, Tensor]
Closure: TypeAlias = Callable[[Leaves], tuple[Tensor | None, Leaves]]
"""From weights to the loss and the unscaled, clipped gradients there. Given no weights: those already at hand."""


def first_slots(
    partition: Partition, paths: Sequence[str], params: Leaves, scalar_device: torch.device
) -> dict[str, Any]:
    def number(value: float, dtype: torch.dtype) -> Tensor:
        return torch.full((), value, dtype=dtype, device=scalar_device)

    state: dict[str, Any] = {STEP: {paths[i]: number(0, torch.int64) for i in params}}
    for name, value in partition.first_scalars.items():
        state[name] = {paths[i]: number(value, widest(scalar_device)) for i in params}
    for i, param in params.items():
        for name, slot in partition.first_slots(real(param)):
            state.setdefault(name, {})[paths[i]] = slot.clone()
    for prefix, rule in partition.prefixed:
        stage: Any = rule
        if rule.scope == "global":
            state |= {
                in_state(prefix, own): number(value, widest(scalar_device)) for own, value in stage._shared().items()
            }
        elif rule.scope == "external":
            made = stage._first_state({paths[i]: param for i, param in params.items()})
            state |= {in_state(prefix, own): slot for own, slot in made.items()}
    return state


class LeafwiseUpdate:
    """One update of a partition.

    Args:
        setting: Its hyperparameters.
        paths: Of all leaves, by number.
        state: Its state, which is not changed.
        count: Its applied updates so far.
        go: A flag, if the update may have to leave everything bit-identical.
    """

    def __init__(
        self, values: HyperValues, paths: Sequence[str], state: Mapping[str, Any], count: Tensor, go: Tensor | None
    ) -> None:
        self.values, self.paths, self.count, self.go = values, paths, count, go
        self.old = state
        self.state = {name: dict(slot) if isinstance(slot, dict) else slot for name, slot in state.items()}

    def run(self, params: Leaves, grads: Leaves, closure: Closure | None = None) -> tuple[Leaves, Leaves]:
        """The new weights, and what the rules made of the gradients. The new state is left in `self.state`."""
        weights = {i: real(param) for i, param in params.items()}
        directions = {i: real(grad).to(weights[i].dtype) for i, grad in grads.items()}
        if self.go is not None:  # a NaN must not reach a decomposition, or a derivative
            directions = {i: self._choose(grad, 0.0) for i, grad in directions.items()}
        for k, (_, rule) in enumerate(self.values.partition.prefixed):
            if rule.role == "gradient":
                directions = self._apply(k, weights, directions)
            elif rule.role == "weights":
                weights |= self._apply(k, weights, {i: w.new_zeros(()).expand_as(w) for i, w in weights.items()})
            elif rule.scope == "external":
                weights |= self._hand_over(k, params, directions, closure)
            else:
                weights |= self._apply(k, weights, directions)
        for i in grads:
            self._keep(STEP, i, self.old[STEP][self.paths[i]] + 1)
        new = {i: like(self._choose(weight, real(params[i])), params[i]) for i, weight in weights.items()}
        return new, {i: like(direction, params[i]) for i, direction in directions.items()}

    def _apply(self, k: int, weights: Leaves, grads: Leaves) -> Leaves:
        prefix, rule = self.values.partition.prefixed[k]
        names = {own: name for name in self.old if (own := in_rule(prefix, name)) and own not in rule.scalars()}
        shared = {own: self.old[name] for own, name in names.items() if isinstance(self.old[name], Tensor)}
        slots, coefficients = [], []
        for i, grad in grads.items():
            path = self.paths[i]
            taken = self.count if rule.role == "weights" else self.old[STEP][path]
            scalars = {name: self.old[name][path] for name in self.values.partition.first_scalars}
            c, scalars = self.values.coefficients(k, (taken + 1).to(widest(taken.device)), scalars, i)
            coefficients.append({name: to_device_async(value, grad.device).to(grad.dtype) for name, value in c.items()})
            own_slots = {
                own: self.old[n][path] for own, n in names.items() if own not in shared and path in self.old[n]
            }
            slots.append({own: s.to(grad.dtype) if s.is_floating_point() else s for own, s in own_slots.items()})
            for name, value in scalars.items():
                self._keep(name, i, value)
        operands = [*grads.values()], [weights[i] for i in grads], slots, coefficients
        if rule.scope == "global" and grads:
            results, shared = rule._apply_all(*operands, shared)  # type: ignore[attr-defined]
            self.state |= {names[own]: self._choose(value, self.old[names[own]]) for own, value in shared.items()}
        else:
            results = list(map(rule.apply, *operands))
        for i, (_, written) in zip(grads, results):
            for own, slot in written.items():
                self._keep(names[own], i, slot)
        return {i: value for i, (value, _) in zip(grads, results)}

    def _hand_over(self, k: int, params: Leaves, directions: Leaves, closure: Closure | None) -> Leaves:
        """An optimizer that is not a rule runs on the host's terms: at once, or not at all."""
        if self.go is not None and not self.go:
            return {}
        numbers = {self.paths[i]: i for i in params}

        def by_path(grads: Leaves) -> dict[str, Tensor]:
            return {self.paths[i]: like(grad, params[i]) for i, grad in grads.items()}

        def evaluate(weights: Mapping[str, Tensor]) -> tuple[Tensor | None, dict[str, Tensor]]:
            assert closure is not None
            moved = {numbers[path]: weight for path, weight in weights.items()}
            loss, grads = closure(moved)
            if not moved:
                return loss, by_path(directions)
            grads = {i: real(grad) for i, grad in grads.items()}
            trial = LeafwiseUpdate(self.values, self.paths, self.old, self.count, None)
            for earlier in range(k):
                grads = trial._apply(earlier, {i: real(weight) for i, weight in moved.items()}, grads)
            return loss, by_path(grads)

        rule: Any = self.values.partition.prefixed[k][1]
        names = {own: name for name in self.old if (own := in_rule("", name))}
        weights, slots = rule._step(
            {path: params[i] for path, i in numbers.items()},
            by_path(directions),
            {own: self.old[name] for own, name in names.items()},
            self.values.values[k],
            closure and evaluate,
        )
        self.state = {name: slot for name, slot in self.state.items() if name not in names.values()}
        self.state |= {in_state("", own): slot for own, slot in slots.items()}
        return {numbers[path]: real(weight) for path, weight in weights.items()}

    def _keep(self, name: str, i: int, value: Tensor) -> None:
        old = self.old[name][self.paths[i]]
        self.state[name][self.paths[i]] = self._choose(value.to(old.dtype), old)

    def _choose(self, new: Tensor, old: Any) -> Tensor:
        return new if self.go is None else torch.where(to_device_async(self.go, new.device), new, old)


def like(value: Tensor, leaf: Tensor) -> Tensor:
    """Pairs of reals as complex numbers again, if the leaf is complex."""
    return torch.view_as_complex(value.contiguous()) if leaf.is_complex() else value
