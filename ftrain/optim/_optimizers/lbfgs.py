"""L-BFGS."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Literal

import torch

from ..._base.errors import unknown
from ..._optim_core.hyper import Hyper, hyperparameter
from ..._optim_core.resolved import ResolvedSpec
from .._arguments import check_whole
from .._spec import Spec
from .from_torch import from_torch


@dataclass(frozen=True)
class lbfgs(Spec):
    """`torch.optim.LBFGS`, run by `from_torch`. One step is up to `max_iter` iterations on the same batch.

    L-BFGS re-evaluates the loss, so it needs a full step, not an update alone, and it forces host-device syncs.
    `info.loss` is the loss before the first iteration.

    Slots: torch's own, such as `old_dirs` and `old_stps`, which appear with the first step.

    Examples:
        >>> step = make_train_step(lambda w: (w - 3).square().sum(), optim.lbfgs(line_search_fn="strong_wolfe"))
        >>> step(step.init(torch.zeros(2)))[0].params
        tensor([3., 3.])
    """

    lr: Hyper = hyperparameter(1.0)
    max_iter: int = 20
    max_eval: int | None = None
    tolerance_grad: Hyper = hyperparameter(1e-7)
    tolerance_change: Hyper = hyperparameter(1e-9)
    history_size: int = 100
    line_search_fn: Literal["strong_wolfe"] | None = None
    _: KW_ONLY
    maximize: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("max_iter", "history_size", *["max_eval"] * (self.max_eval is not None)):
            check_whole(self, name, 1)
        if self.line_search_fn not in (None, "strong_wolfe"):
            raise unknown("line_search_fn", self.line_search_fn, ["strong_wolfe"])
        if self.maximize and torch.__version__ < "2.14":
            raise ValueError("lbfgs takes maximize=True from torch 2.14 on. Negate the loss instead.")

    def _resolve(self) -> ResolvedSpec:
        arguments = {field.name: getattr(self, field.name) for field in fields(self)}
        if not self.maximize:
            del arguments["maximize"]
        return from_torch(torch.optim.LBFGS, **arguments)._resolve()
