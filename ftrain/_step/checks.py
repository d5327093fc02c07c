"""What a step refuses inside a transform."""

import torch

from .._base.modes import is_differentiating
from .config import StepConfig


def check_transformable(config: StepConfig, runs_loss: bool) -> None:
    """For a call inside a torch.func transform, or inside the loss of an outer step."""
    if (
        runs_loss
        and any(config.policy_of(loss).compute == torch.float16 for loss in config.losses)
        and is_differentiating()
    ):
        raise RuntimeError(
            "An fp16 step can't be differentiated: small meta-gradients vanish in fp16, and no loss scale protects "
            'them. Use precision="fp32" for the inner step.'
        )
    if runs_loss and config.shared:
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
