"""Updates the partitions whose rules need whole leaves, such as LAMB, out of place and before anything is written."""

from .._base.generators import TorchGenerators
from .._optim_core.leafwise import LeafwiseUpdate
from .._state.flat_buffer import FlatBuffer
from .._state.slots import HALF, WEIGHTS
from .._state.streams import Stream
from .backend import GroupUpdate
from .batched import BatchedUpdate
from .closure import LateSkip, make_closure
from .leaf_kernel import Compile
from .packed import PackedUpdate
from .reference import ReferenceUpdate
from .scalars import Scalars
from .sharded_leaves import update_gathered
from .update import Evaluate, Norms, ReduceNorm, Update, WholeLeaves


def update_whole_leaves(
    update: Update, norms: Norms, scalars: Scalars, evaluate: Evaluate | None, reduce_norm: ReduceNorm
) -> WholeLeaves:
    """Run the partitions of every group that has such a partition, in order. It may raise `LateSkip`.

    `evaluate` is for the optimizer's closure, and None in `step.update`.
    """
    plan, packed, hyper = update.plan, update.packed, update.hyper_values()
    done = {group: packed.flat_buffers[group] for group in plan.groups if group not in plan.fused_tables}
    unpacked_slots, passes = dict(packed.unpacked_slots), dict(zip(plan.groups, norms.passes))
    with Stream.of(packed, update.key, "update").forked(TorchGenerators(packed.devices)):  # a rule may draw
        for name in plan.active:
            groups = [group for group in done if name in group.partitions]
            if name not in plan.unfused:
                for group in groups:
                    by_leaf = ReferenceUpdate(group, list(map(norms.grads.get, group.leaf_ids)))
                    done[group] = by_leaf.prepare(done[group], scalars.tables[group, (name,)])()
                continue
            apply_mask, grad_scale = scalars.unfused[name]
            arguments = hyper[name], packed.layout.paths, unpacked_slots[name], packed.counts[name], apply_mask
            is_sharded = any(group.leaves[0].shard_spec for group in groups)
            if name in plan.batched and not is_sharded:
                batched = BatchedUpdate(*arguments, grad_scale, plan.steps_unreached)
                for group in groups:
                    done[group] = batched.run(group, done[group], norms.grads, _compiler(passes[group]))
                unpacked_slots[name] = batched.state
                continue
            found = {i: leaf for group in groups for i, leaf in zip(group.leaf_ids, done[group][WEIGHTS].leaves)}
            params = {i: found[i] for i in packed.layout.members[name]}
            grads = update.scaled_grads(norms.grads, params, grad_scale)
            if is_sharded:
                new, unpacked_slots[name] = update_gathered(packed.layout, hyper[name], *arguments[2:], params, grads)
            else:
                leafwise = LeafwiseUpdate(*arguments)
                new, _ = leafwise.run(
                    params, grads, evaluate and make_closure(update, norms.loss, evaluate, reduce_norm, name)
                )
                unpacked_slots[name] = leafwise.state
            for group in groups:
                done[group] = done[group] | {WEIGHTS: FlatBuffer(group, [new[i] for i in group.leaf_ids])}
                done[group].pop(HALF, None)

    weights = (leaf for flat_buffers in done.values() for leaf in flat_buffers[WEIGHTS].leaves)
    if plan.may_call_closure and not all(weight.isfinite().all() for weight in weights):  # a line search may overshoot
        raise LateSkip(scalars.check.overflow)
    return WholeLeaves(done, unpacked_slots)


def _compiler(first_pass: GroupUpdate) -> Compile | None:
    """The second pass over a group is compiled only if the first was."""
    return first_pass.backend.compile if isinstance(first_pass, PackedUpdate) and first_pass.compiles else None
