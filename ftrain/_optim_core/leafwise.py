"""The unfused update: runs a partition's rules leaf by leaf, on state laid out as in `opt_state[partition]`.

`Spec.update` runs every partition this way. A step does so only for partitions whose rules can't be fused.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._base.tensors import real, to_device_async, widest
from .fused_chain import STEP, in_rule, in_state
from .hyper_values import HyperValues
from .resolved import Partition

Leaves: TypeAlias = dict[int, Tensor]
"""Tensors by leaf id."""
Closure: TypeAlias = Callable[[Leaves], tuple[Tensor | None, Leaves]]
"""Evaluates the loss and the unscaled, clipped gradients at given weights. `{}` reuses the step's first evaluation."""


def first_slots(
    partition: Partition, paths: Sequence[str], params: Leaves, scalar_device: torch.device
) -> dict[str, Any]:
    """Build a partition's initial state, by slot and path: step counts, scalars and slots."""

    def scalar(value: float, dtype: torch.dtype) -> Tensor:
        return torch.full((), value, dtype=dtype, device=scalar_device)

    state: dict[str, Any] = {STEP: {paths[i]: scalar(0, torch.int64) for i in params}}
    for name, value in partition.first_scalars.items():
        state[name] = {paths[i]: scalar(value, widest(scalar_device)) for i in params}
    for i, param in params.items():
        for name, slot in partition.first_slots(real(param)):
            state.setdefault(name, {})[paths[i]] = slot.clone()
    for prefix, rule in partition.prefixed:
        stage: Any = rule
        if rule.scope == "global":
            state |= {
                in_state(prefix, key): scalar(value, widest(scalar_device)) for key, value in stage._shared().items()
            }
        elif rule.scope == "external":
            initial = stage._first_state({paths[i]: param for i, param in params.items()})
            state |= {in_state(prefix, key): slot for key, slot in initial.items()}
    return state


class LeafwiseUpdate:
    """One update of a partition, leaf by leaf.

    Args:
        values: The partition's hyperparameter values.
        paths: The path of every leaf, by leaf id.
        state: The partition's optimizer state, which is not modified.
        count: The partition's count of applied updates.
        apply_mask: A 0-d bool tensor. If it is false, the weights and state stay bit-identical. None always applies.
    """

    def __init__(
        self,
        values: HyperValues,
        paths: Sequence[str],
        state: Mapping[str, Any],
        count: Tensor,
        apply_mask: Tensor | None,
    ) -> None:
        self.values, self.paths, self.count, self.apply_mask = values, paths, count, apply_mask
        self.old = state
        self.state = {name: dict(slot) if isinstance(slot, dict) else slot for name, slot in state.items()}

    def run(self, params: Leaves, grads: Leaves, closure: Closure | None = None) -> tuple[Leaves, Leaves]:
        """Return the new weights and the transformed gradients. The new optimizer state is left in `self.state`."""
        weights = {i: real(param) for i, param in params.items()}
        directions = {i: real(grad).to(weights[i].dtype) for i, grad in grads.items()}
        if self.apply_mask is not None:  # on a skip, keep NaNs out of matrix decompositions and derivatives
            directions = {i: self._masked(grad, 0.0) for i, grad in directions.items()}
        for k, (_, rule) in enumerate(self.values.partition.prefixed):
            if rule.role == "gradient":
                directions = self._apply(k, weights, directions)
            elif rule.role == "weights":
                weights |= self._apply(k, weights, {i: w.new_zeros(()).expand_as(w) for i, w in weights.items()})
            elif rule.scope == "external":
                weights |= self._apply_external(k, params, directions, closure)
            else:
                weights |= self._apply(k, weights, directions)
        for i in grads:
            self._store(STEP, i, self.old[STEP][self.paths[i]] + 1)
        new = {i: like(self._masked(weight, real(params[i])), params[i]) for i, weight in weights.items()}
        return new, {i: like(direction, params[i]) for i, direction in directions.items()}

    def _apply(self, k: int, weights: Leaves, grads: Leaves) -> Leaves:
        """Run rule `k` on the leaves in `grads`, store its new slots, and return its output for each leaf."""
        prefix, rule = self.values.partition.prefixed[k]
        # From the name that the rule uses for each slot to its name in the state.
        names = {key: name for name in self.old if (key := in_rule(prefix, name)) and key not in rule.scalars()}
        shared = {key: self.old[name] for key, name in names.items() if isinstance(self.old[name], Tensor)}
        slots, coefficients = [], []
        for i, grad in grads.items():
            path = self.paths[i]
            steps_taken = self.count if rule.role == "weights" else self.old[STEP][path]
            scalars = {name: self.old[name][path] for name in self.values.partition.first_scalars}
            c, scalars = self.values.coefficients(k, (steps_taken + 1).to(widest(steps_taken.device)), scalars, i)
            coefficients.append({name: to_device_async(value, grad.device).to(grad.dtype) for name, value in c.items()})
            leaf_slots = {
                key: self.old[n][path] for key, n in names.items() if key not in shared and path in self.old[n]
            }
            slots.append({key: s.to(grad.dtype) if s.is_floating_point() else s for key, s in leaf_slots.items()})
            for name, value in scalars.items():
                self._store(name, i, value)
        operands = [*grads.values()], [weights[i] for i in grads], slots, coefficients
        if rule.scope == "global" and grads:
            results, shared = rule._apply_all(*operands, shared)  # type: ignore[attr-defined]
            self.state |= {names[key]: self._masked(value, self.old[names[key]]) for key, value in shared.items()}
        else:
            results = list(map(rule.apply, *operands))
        for i, (_, written) in zip(grads, results):
            for key, slot in written.items():
                self._store(names[key], i, slot)
        return {i: value for i, (value, _) in zip(grads, results)}

    def _apply_external(self, k: int, params: Leaves, directions: Leaves, closure: Closure | None) -> Leaves:
        """Run rule `k`, a `from_torch` optimizer. Its update can't be masked, so the host reads `apply_mask`."""
        if self.apply_mask is not None and not self.apply_mask:
            return {}
        leaf_ids = {self.paths[i]: i for i in params}

        def by_path(grads: Leaves) -> dict[str, Tensor]:
            return {self.paths[i]: like(grad, params[i]) for i, grad in grads.items()}

        def evaluate(weights: Mapping[str, Tensor]) -> tuple[Tensor | None, dict[str, Tensor]]:
            assert closure is not None
            moved = {leaf_ids[path]: weight for path, weight in weights.items()}
            loss, grads = closure(moved)
            if not moved:
                return loss, by_path(directions)
            grads = {i: real(grad) for i, grad in grads.items()}
            trial = LeafwiseUpdate(self.values, self.paths, self.old, self.count, None)
            for earlier in range(k):
                grads = trial._apply(earlier, {i: real(weight) for i, weight in moved.items()}, grads)
            return loss, by_path(grads)

        rule: Any = self.values.partition.prefixed[k][1]
        names = {key: name for name in self.old if (key := in_rule("", name))}
        weights, slots = rule._step(
            {path: params[i] for path, i in leaf_ids.items()},
            by_path(directions),
            {key: self.old[name] for key, name in names.items()},
            self.values.values[k],
            closure and evaluate,
        )
        self.state = {name: slot for name, slot in self.state.items() if name not in names.values()}
        self.state |= {in_state("", key): slot for key, slot in slots.items()}
        return {leaf_ids[path]: real(weight) for path, weight in weights.items()}

    def _store(self, name: str, i: int, value: Tensor) -> None:
        old = self.old[name][self.paths[i]]
        self.state[name][self.paths[i]] = self._masked(value.to(old.dtype), old)

    def _masked(self, new: Tensor, old: Any) -> Tensor:
        return new if self.apply_mask is None else torch.where(to_device_async(self.apply_mask, new.device), new, old)


def like(value: Tensor, leaf: Tensor) -> Tensor:
    """View pairs of reals as complex numbers again, if `leaf` is complex."""
    return torch.view_as_complex(value.contiguous()) if leaf.is_complex() else value
