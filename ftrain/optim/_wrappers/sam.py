"""Sharpness-aware minimization. The step takes the second gradient, in `_update/sam.py`."""

from dataclasses import dataclass, replace

from ..._optim_core.hyper import Hyper, hyperparameter
from ..._optim_core.resolved import Partition
from .._arguments import maximizes
from .wrapper import Wrapper


@dataclass(frozen=True)
class sam(Wrapper):
    """Sharpness-aware minimization (Foret et al., 2021): run `spec` on the gradient evaluated at

        w + rho * g / |g|          # adaptive (Kwon et al., 2021): w + rho * w**2 * g / |w * g|

    The loss runs twice per step, with the same random numbers. The buffers, `info.loss` and `info.aux` come from the
    first pass, and `info.grad_norm` from the second. An overflow in either pass counts as one skipped step.

    Examples:
        >>> spec = optim.sam(optim.sgd(0.1, momentum=0.9), rho=0.05)
    """

    rho: Hyper = hyperparameter(0.05)
    adaptive: bool = False

    def _change(self, partition: Partition) -> Partition:
        if partition.optimizer and partition.optimizer._kind().lower() == "lbfgs":
            raise ValueError("sam can't wrap L-BFGS, whose own evaluations of the loss would not be sharpened.")
        if maximizes(partition.optimizer):
            raise ValueError("sam can't wrap maximize=True: it would climb towards better weights. Negate the loss.")
        return replace(partition, sam=self)
