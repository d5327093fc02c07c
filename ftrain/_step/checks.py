"""What a call checks before its loss runs, beside the state and the modules' structure."""

import torch

from .._base.errors import listing, warn
from .._base.modes import is_differentiating
from .._modules.binding import may_have_new_requires_grad
from .._state.packed import PackedState
from .config import StepConfig


def check_transformable(config: StepConfig, runs_loss: bool) -> None:
    """For a call inside a torch.func transform, or inside the loss of an outer step."""
    if runs_loss and config.policy.compute == torch.float16 and is_differentiating():
        raise RuntimeError(
            "An fp16 step can't be differentiated: small meta-gradients vanish in fp16, and no loss scale protects "
            'them. Use precision="fp32" for the inner step.'
        )
    for partition in config.resolved.partitions:
        if partition.optimizer and partition.optimizer.scope == "external":
            raise RuntimeError(
                f"{partition.optimizer!r} works in place and on the host, so it can't run inside a torch.func "
                "transform. Use one of ftrain's own optimizers."
            )


def warn_of_ignored_edits(packed: PackedState) -> None:
    """Warn of a `requires_grad` that was changed after `init`, and of weights loaded before the first step.

    Once a run is under way, a module's own weights are free for other uses, such as evaluating a checkpoint.
    """
    layout, model = packed.layout, packed.layout.model
    if may_have_new_requires_grad(model):
        model.warn_of_toggles(layout.partitions_of)
    if not model.reading.may_be_loaded:
        return
    loaded = [
        i for i in model.reading.loaded(model.parameter) if i in layout.partitions_of and i not in layout.shard_specs
    ]
    if not loaded or packed.calls or not model.reading.is_latest(model.owners[loaded[0]][0].module):
        return
    weights = packed.weights()
    pairs = {i: (model.parameter(i).to(weights[i]), weights[i]) for i in loaded if not weights[i].is_meta}
    if lost := [layout.paths[i] for i, pair in pairs.items() if not torch.equal(*pair)]:
        warn(
            f"The module's {listing(lost)} changed after init, as by load_state_dict, but the state has its own copy "
            "and trains from the earlier values. Load the weights first, and then call step.init(model)."
        )
