"""What a step refuses inside a transform, on a `fully_shard` model, in `update` and in `per_example_grad`."""

import torch

from .._base.errors import listing
from .._base.modes import is_differentiating
from .._base.precision import is_narrow
from .._base.tensors import HALF_DTYPES
from .._distributed.process_groups import axis_ranks
from .._optim_core.controls import Controls
from .._state.layout import Layout, LossKey
from .config import StepConfig


def check_wide(config: StepConfig) -> None:
    if is_narrow(policy := config.policy):
        raise RuntimeError(
            f"A step with master_bits={policy.master_bits} and slot_bits={policy.slot_bits} can't be differentiated, "
            "or run inside another torch.func transform or a loss: it rounds its state to integer codes, which have no "
            "derivative. Give the inner step a Policy with master_bits=32 and slot_bits=32. It accepts this state."
        )


def check_transformable(config: StepConfig, runs_loss: bool) -> None:
    """For a call inside a torch.func transform, or inside the loss of an outer step."""
    check_wide(config)
    if (
        runs_loss
        and any(config.policy_of(loss).compute == torch.float16 for loss in config.losses)
        and is_differentiating()
    ):
        raise RuntimeError(
            "An fp16 step can't be differentiated: small meta-gradients vanish in fp16, and no loss scale protects "
            'them. Use precision="fp32" for the inner step.'
        )
    if runs_loss and config.shared is not None:
        raise RuntimeError(
            "shared= keeps one autograd graph from loss to loss, which a torch.func transform doesn't allow. Call its "
            "function in each loss instead."
        )
    for partition in config.resolved.partitions:
        if partition.optimizer and partition.optimizer.scope == "external":
            raise RuntimeError(
                f"{partition.optimizer!r} works in place and on the host, so it can't run inside a torch.func "
                "transform. Use one of ftrain's own optimizers."
            )


def check_fully_sharded(config: StepConfig, layout: Layout) -> None:
    if not (fsdp := layout.model.fsdp) or not fsdp.params:
        return
    options = {
        f"shard={config.shard!r}": config.shard,
        "shared=": config.shared is not None,
        "jit=True": config.jit is True,
        "per_example": config.per_example,
        'autodiff="func"': config.autodiff == "func",
        f"master_bits={config.policy.master_bits}": config.policy.master_bits < 32,
        "a mutable weight": fsdp.params.keys() & set(layout.mutable),
        "CPUOffloadPolicy": any(param.is_offloaded for param in fsdp.params.values()),
    }
    for option in filter(options.get, options):
        raise ValueError(
            f"The model is sharded by fully_shard, and a step can't combine that with {option}. Leave it out."
        )
    data_axes, *others = (axis_ranks(mesh) for mesh in {param.mesh for param in fsdp.params.values()})
    all_axes = data_axes.union(*(axis_ranks(spec.mesh) for spec in layout.shard_specs.values()))
    if any(axes != data_axes for axes in others) or (config.mesh is not None and axis_ranks(config.mesh) - all_axes):
        raise ValueError(
            "All calls of fully_shard must have one mesh, with every rank that has a batch of its own. The step takes "
            "that mesh from the model, so leave out mesh=."
        )
    for i, param in fsdp.params.items():
        dtype = param.gathered_dtype or (layout.leaves[i].given if i in layout.partitions_of else None)
        for loss in config.losses if dtype in HALF_DTYPES else ():
            needs_autocast = dtype == torch.float16 or layout.leaves[i].given in layout.recast
            if (compute := config.policy_of(loss).compute) != dtype and (needs_autocast or compute in HALF_DTYPES):
                raise ValueError(
                    f"FSDP2 gathers {layout.paths[i]!r} in {dtype}, but the step computes in {compute}. Give the step "
                    f"""precision="{"fp16" if dtype == torch.float16 else "bf16"}", or change the model to match."""
                )


def check_update_alone(config: StepConfig, controls: Controls) -> None:
    if any(partition.sam for partition in config.resolved.partitions):
        raise TypeError("sam evaluates the loss a second time, so it needs a whole step, not an update alone.")
    owners: dict[str, LossKey] = {}
    for loss in config.losses if config.has_shared_partitions else ():
        for name in controls.toggles.keys() & loss.partitions if loss.key not in controls.resting else ():
            if owners.setdefault(name, loss.key) != loss.key:
                raise ValueError(
                    f"The losses {listing([owners[name], loss.key])} both train {name!r}, so update would apply its "
                    "gradients twice. Take a whole step, or make a step of each loss."
                )


def check_per_example_grad(config: StepConfig, layout: Layout) -> None:
    if config.shared is not None:
        raise ValueError("per_example_grad can't use shared=. Make a step whose loss calls that function.")
    if layout.shard_specs:
        raise ValueError("per_example_grad needs whole weights, and this state's are spread over the ranks.")
