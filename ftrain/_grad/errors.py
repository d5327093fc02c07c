"""The errors by which a forward pass refuses a loss, or asks to be run in another way."""

from collections.abc import Iterable

import torch

from .._base.errors import listing


class UnsupportedLossError(RuntimeError):
    """The loss does something that no engine can differentiate rightly."""


class NeedsAutograd(RuntimeError):
    """torch.func would give a wrong gradient without saying so. The message completes "loss_fn ..."."""


class NeedsGuard(BaseException):
    """A pass that ran without the guard can't be shown to be right. No `except Exception` in a hook stops this."""


NEVER_RETRIED = (UnsupportedLossError, Warning, MemoryError, torch.OutOfMemoryError)
"""The errors after which a loss is not run again with another engine, or without vmap."""


def weight_was_edited(path: str, how: str) -> UnsupportedLossError:
    return UnsupportedLossError(
        f"loss_fn tried to change the weight {path!r} in place, {how}. A step changes weights only through its "
        "optimizer. Edit state.params between steps, work on a clone, or make it a buffer. If the weight is frozen and "
        f"the change should last, pass mutable={path!r} to make_train_step, or a glob for all such weights. If this "
        "initializes a layer from data, run one forward pass before init."
    )


def original_was_used(paths: Iterable[str]) -> UnsupportedLossError:
    return UnsupportedLossError(
        f"The loss uses the original {listing(paths)} through a reference taken before the step, such as a global "
        "or a list of parameters. That holds the first weights, and its gradient would be lost. Read it from the "
        "params that loss_fn is given, or detach() it if the first weights are what you mean."
    )
