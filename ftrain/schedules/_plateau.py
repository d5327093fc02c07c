"""Cutting the learning rate when a metric stops improving."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal, Self

from torch import Tensor

from ._arguments import non_negative, number, one_of, optional, settle, whole


@dataclass(frozen=True)
class reduce_on_plateau:
    """An immutable `ReduceLROnPlateau`: `update(metric)` returns a new instance, whose `lr` you pass in `hyper=`.

    A metric is bad unless it beats the best so far by `threshold`. After more than `patience` bad ones in a row:

        lr = max(lr * factor, min_lr)        # unless that lowers it by `eps` or less

    and the next `cooldown` metrics can't count as bad. `best`, `num_bad_epochs` and `cooldown_counter` are its state.

    Examples:
        >>> plateau = schedules.reduce_on_plateau(0.1, factor=0.5, patience=1)
        >>> for loss in (3.0, 2.0, 2.0, 2.0):
        ...     plateau = plateau.update(loss)
        >>> plateau.lr
        0.05
    """

    lr: float
    mode: Literal["min", "max"] = "min"
    factor: float = 0.1
    patience: int = 10
    threshold: float = 1e-4
    threshold_mode: Literal["rel", "abs"] = "rel"
    cooldown: int = 0
    min_lr: float = 0.0
    eps: float = 1e-8
    _: KW_ONLY
    best: float | None = None
    num_bad_epochs: int = 0
    cooldown_counter: int = 0

    def __post_init__(self) -> None:
        settle(self, lr=non_negative, factor=non_negative, min_lr=non_negative, eps=non_negative)
        settle(self, mode=one_of(("min", "max")), threshold=non_negative, threshold_mode=one_of(("rel", "abs")))
        settle(self, patience=whole(0), cooldown=whole(0))
        settle(self, best=optional(number), num_bad_epochs=whole(0), cooldown_counter=whole(0))
        if self.factor >= 1:
            raise ValueError(
                f"reduce_on_plateau's factor must be below 1, not {self.factor}. It multiplies the rate: 0.5 halves it."
            )
        if self.threshold >= 1 and (self.mode, self.threshold_mode) == ("min", "rel"):
            raise ValueError(
                f"reduce_on_plateau's threshold {self.threshold} asks the metric to fall by 100% or more. "
                "Pass a fraction below 1, or threshold_mode='abs'."
            )

    def update(self, metric: float | Tensor) -> Self:
        """Record `metric`, and return a new instance, whose `lr` may be lower.

        A tensor forces a host-device sync, so don't call this at every step.
        """
        if isinstance(metric, Tensor) and metric.numel() == 1:
            metric = metric.item()
        metric = number(metric, "The metric for reduce_on_plateau")
        best, bad = (metric, 0) if self._improves(metric) else (self.best, self.num_bad_epochs + 1)
        lr, cooling = self.lr, self.cooldown_counter
        if cooling:
            bad, cooling = 0, cooling - 1
        if bad > self.patience:
            lower = max(lr * self.factor, self.min_lr)
            lr, bad, cooling = lower if lr - lower > self.eps else lr, 0, self.cooldown
        return replace(self, lr=lr, best=best, num_bad_epochs=bad, cooldown_counter=cooling)

    def _improves(self, metric: float) -> bool:
        sign = 1 if self.mode == "max" else -1
        best = -sign * math.inf if self.best is None else self.best
        margin = sign * self.threshold
        goal = best * (1 + margin) if self.threshold_mode == "rel" else best + margin
        return sign * metric > sign * goal
