"""A loss function, and the choice of the engine that differentiates it."""

import dis
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from .._base.errors import first_line, is_library
from .._base.generators import fork_rng
from .._base.modes import is_transformed
from .._base.precision import Policy
from .._state.packed import PackedState
from .engines import Sink, by_autograd, by_func
from .forward import Forward
from .guard import NeedsAutograd, UnsupportedLossError
from .snapshot import snapshot

Autodiff: TypeAlias = Literal["auto", "func", "autograd"]

_NO_AUTOGRAD = "A loss that needs the autograd engine can't run inside a torch.func transform."


@dataclass(frozen=True)
class LossOutput:
    loss: Tensor | None
    aux: Any
    grads: dict[int, Tensor]
    """Of the leaves that were reached, multiplied by the scale."""
    buffers: dict[str, Tensor]
    happened: Tensor | None = None
    """A flag that is false if the loss sits out after all, where the host can't tell."""


class Objective:
    """It remembers one thing, which changes no result: that torch.func, or its vmap, has failed on this loss."""

    def __init__(self, loss_fn: Callable[..., Any], autodiff: Autodiff, policy: Policy) -> None:
        self.loss_fn, self.autodiff, self.policy = loss_fn, autodiff, policy
        self.fallback: str | None = None
        """Why `"auto"` left torch.func."""
        self.unmappable: str | None = None
        """Why per-example gradients left vmap for a loop."""

    @property
    def is_mappable(self) -> bool:
        return self.autodiff != "autograd" and not self.fallback and not self.unmappable

    def __str__(self) -> str:
        if self.autodiff != "auto":
            return f"{'torch.func' if self.autodiff == 'func' else 'autograd'}, as asked"
        engine = f"autograd, because {self.fallback}" if self.fallback else "torch.func, which has served so far"
        return f"{engine}; one example at a time, because {self.unmappable}" if self.unmappable else engine

    def evaluate(
        self,
        packed: PackedState,
        weights: Sequence[Tensor],
        buffers: dict[str, Tensor],
        args: Sequence[Any],
        wrt: Sequence[int],
        scale: Tensor,
        seed: int,
        *,
        keeps_buffers: bool = False,
        sink: Sink | None = None,
        can_retry: bool = False,
    ) -> LossOutput:
        """The loss at `weights`, and its gradients for the leaves in `wrt`.

        It changes nothing, so it can be called again at other weights, and then draws the same random numbers.
        With `keeps_buffers`, a pass that changes a buffer is refused. `can_retry` is whether the caller, should this
        fail under the caller's own vmap, will call again without it.
        """

        def run(engine: str) -> LossOutput:
            forward = Forward(self.loss_fn, args, packed, buffers, self.policy, engine)
            with fork_rng(seed, set(packed.devices)), forward:
                grads = (partial(by_autograd, sink=sink) if engine == "autograd" else by_func)(
                    forward, weights, wrt, scale
                )
                if keeps_buffers:
                    forward.check_buffers_are_kept()
                dense = {i: grad if grad.layout is torch.strided else grad.to_dense() for i, grad in grads.items()}
                loss = None if forward.loss is None else forward.loss.clone()
                return LossOutput(loss, forward.aux(), dense, forward.new_buffers())

        is_nested = is_transformed()
        if self.autodiff == "autograd" and is_nested:
            raise RuntimeError('autodiff="autograd" cannot run inside a torch.func transform. Use "auto" or "func".')
        if self.autodiff == "autograd" or (self.fallback and not is_nested):
            return run("autograd")
        restore = None if is_nested or self.autodiff == "func" else snapshot(args)
        try:
            return run("auto" if restore or (can_retry and self.autodiff == "auto") else "func")
        except Exception as error:
            if not _may_be_funcs_fault(error):
                raise
            reason = _reason(error)
            if is_nested and (explanation := _under_a_transform(error)):
                raise RuntimeError(explanation) from error
            if restore is None:
                remedy = (
                    _NO_AUTOGRAD
                    if is_nested
                    else 'A loss that torch.func can\'t run needs autodiff="auto" or "autograd".'
                )
                if isinstance(error, NeedsAutograd):
                    raise RuntimeError(f"{reason}, so torch.func could give a wrong gradient. {remedy}") from error
                error.add_note(remedy)
                raise
        restore()
        evaluation = run("autograd")
        self.fallback = reason
        return evaluation


def _reason(error: Exception) -> str:
    if isinstance(error, NeedsAutograd):
        return f"loss_fn {error}"
    return f"torch.func raised {first_line(error)}"


def _under_a_transform(error: Exception) -> str | None:
    """What to say of an error that torch blames on a transform. Any other may be an ordinary bug in the loss."""
    text = str(error)
    if text.startswith("vmap") and "randomness" in text:
        return (
            "The loss draws random numbers, as dropout does, and vmap must be told how. Give it "
            'randomness="different": each member of a stack then draws what it would by itself.'
        )
    if text.startswith(("vmap", "Batching rule")):
        return (
            "The loss can't run under vmap, for the reason above. It can't read a value (as .item(), `if tensor:` and "
            "BatchNorm's momentum=None do), make a shape that depends on one, or call an operation that vmap has no "
            "rule for. Use torch.where for a choice, or step each member by itself."
        )
    if any(sign in text for sign in ("functorch", "torch.func", "vmap", "doesn't have storage")):
        return f"{_NO_AUTOGRAD} This one does: {_reason(error)}. Rewrite that part, or call the step outside."
    return None


def _may_be_funcs_fault(error: BaseException) -> bool:
    """False for ftrain's own refusals, for a lack of memory, and for what the user's code raised on purpose."""
    if isinstance(error, NeedsAutograd):
        return True
    if (
        isinstance(error, UnsupportedLossError | Warning | MemoryError | torch.OutOfMemoryError)
        or not error.__traceback__
    ):
        return False
    origin = error.__traceback__
    while origin.tb_next:
        origin = origin.tb_next
    code = origin.tb_frame.f_code
    is_raise = dis.opname[code.co_code[origin.tb_lasti]] == "RAISE_VARARGS"
    is_torch = is_library(code.co_filename) and not origin.tb_frame.f_globals["__name__"].startswith("ftrain")
    if is_raise and not is_torch:
        cause = error.__cause__ or error.__context__
        return cause is not None and _may_be_funcs_fault(cause)
    return True
