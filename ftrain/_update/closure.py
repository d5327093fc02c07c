"""The closure through which a torch optimizer, such as L-BFGS, evaluates the loss again within one update."""

from torch import Tensor

from .._base.modes import step_modes
from .._optim_core.leafwise import Closure, Leaves
from .update import Evaluate, ReduceNorm, Update


class LateSkip(BaseException):
    """A value that isn't finite turned up after the update had begun. No optimizer's `except Exception` stops this."""

    def __init__(self, overflow: Tensor) -> None:
        self.overflow = overflow


def make_closure(
    update: Update, loss: Tensor | None, evaluate: Evaluate, reduce_norm: ReduceNorm, name: str
) -> Closure:
    """The closure for partition `name`. Its gradients are unscaled, clipped and checked like the step's first ones."""

    @step_modes()
    def closure(weights: Leaves) -> tuple[Tensor | None, Leaves]:
        if not weights:
            return loss, {}
        moved_loss, grads = evaluate(weights)
        scalars = update.scalars(reduce_norm(update, update.norms(grads, moved_loss, [])))
        if scalars.check.found_inf:
            raise LateSkip(scalars.check.overflow)
        return moved_loss, update.scaled_grads(grads, weights, scalars.unfused[name][1])

    return closure
