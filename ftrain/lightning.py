"""`StepModule`: a `LightningModule` that trains with an ftrain step. It needs the `lightning` extra."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic, NoReturn, Self

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from typing_extensions import TypeVar

from . import tree
from ._base.errors import describe, listing, warn
from ._base.interrupts import defer_sigint
from ._checkpoint import load, save
from ._distributed.shard_specs import Shard
from ._interop.bind import write_back
from ._state.train_state import TrainState
from ._step.api import TrainStep, with_options

__all__ = ["StepModule"]

_Info = TypeVar("_Info", default=Any)
_CHECKPOINT = "ftrain"
_REFUSED_CALLBACKS = {
    callbacks.BaseFinetuning: "Toggle partitions with advance(..., active=...).",
    callbacks.LearningRateFinder: "Try rates with advance(..., hyper={'lr': rate}).",
    callbacks.LearningRateMonitor: "Log ftrain.to_floats(info), which has the rates.",
    callbacks.ModelPruning: "Prune with self.state = self.step.edit(self.state, fn).",
    callbacks.StochasticWeightAveraging: "Average the weights with optim.ema.",
}
"""Each works through a torch optimizer or edits the modules' weights, and the step would not see that."""
_GRADIENT_HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step")


class StepModule(pl.LightningModule, Generic[_Info]):
    """A `LightningModule` whose `training_step` calls `advance`, which takes one ftrain step.

    Lightning runs the loop, the loggers and the checkpoints. The step has the losses, the optimizers, the precision
    and the clip. On several devices, the step also exchanges the gradients, in place of DDP.

    Args:
        nets: The module to train, or a dict of modules. The step's losses get it as their first argument.
        step: From `make_train_step`, without a `mesh`.
        shard: On several devices, what the ranks share out, as in `make_train_step`.
    """

    __jit_unused_properties__ = ["state", *pl.LightningModule.__jit_unused_properties__]  # noqa: RUF012

    sync_every_step: bool = True
    """Whether `advance` copies the new weights into `nets`. If False, they are copied only for validation, for a
    checkpoint, at the end of `fit` and by `sync`."""

    def __init__(
        self, nets: nn.Module | Mapping[str, nn.Module], step: TrainStep[_Info], *, shard: Shard = None
    ) -> None:
        super().__init__()
        if not isinstance(step, TrainStep):
            raise TypeError(f"StepModule's second argument is a step from make_train_step, not {describe(step)}.")
        if not isinstance(nets, nn.Module | Mapping):
            raise TypeError(f"StepModule trains an nn.Module or a dict of them, not {describe(nets)}.")
        self.automatic_optimization = False
        self.nets: Any = nets if isinstance(nets, nn.Module) else nn.ModuleDict(nets)
        """The modules that are trained."""
        self.step = step
        """The step. During `fit` on several devices, it has their mesh."""
        self._shard = shard
        self._state: TrainState | None = None
        self._is_stale = self._has_advanced = False

    @property
    def state(self) -> TrainState:
        """The state of the current `fit`, or of the last. Assign to it to change the weights in mid-run."""
        if self._state is None:
            raise RuntimeError("There is no state before Trainer.fit. With ddp_spawn, only the workers have one.")
        return self._state

    @state.setter
    def state(self, state: TrainState) -> None:
        self._state, self._is_stale = state, True
        if self.sync_every_step:
            self.sync()

    def advance(self, *args: Any, **kwargs: Any) -> _Info:
        """Call `step(state, *args, **kwargs)`, keep the new state, count one `global_step`, and return the `info`."""
        if self._state is None:
            raise RuntimeError("advance runs in training_step, and needs StepModule's own configure_optimizers.")
        optimizer, *others = self.trainer.optimizers
        if others or self.trainer.lr_scheduler_configs or optimizer.param_groups[0].keys() != {"params"}:
            raise ValueError(
                "A step ignores torch's optimizers, schedulers and param_groups. Put a schedule in the spec, or pass "
                "the rate with advance(..., hyper={'lr': rate})."
            )
        with defer_sigint():  # so that a state which the step has returned is kept
            self._is_stale = self._has_advanced = True  # a failed step may leave some updates in a donated state
            self.state, info = self.step(self._state, *args, **kwargs)
        self.optimizers().step()  # type: ignore[union-attr]  # only this call moves global_step
        return info

    def sync(self) -> None:
        """Copy the state's weights and buffers into `nets`, if they are newer. With `shard`, every rank must call."""
        if self._is_stale:
            write_back(self.state)
            self._is_stale = False

    def configure_callbacks(self) -> Any:
        """Keep Lightning from wrapping this module in DDP, whose buckets and broadcasts would serve no purpose."""
        if self.trainer.state.fn == "fit" and isinstance(strategy := self.trainer.strategy, DDPStrategy):
            vars(strategy)["configure_ddp"] = lambda: vars(strategy).pop("configure_ddp")  # for this fit alone
        return []

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Make the first state. By now the modules are on their device, and have a resumed checkpoint's weights."""
        self._check_trainer()
        self._check_callbacks()
        inside = set(self.nets.parameters())
        if outside := [name for name, param in self.named_parameters() if param.requires_grad and param not in inside]:
            warn(f"The step trains only `nets`, and not {listing(outside)}. Move that into `nets`, or freeze it.")
        if isinstance(self.trainer.strategy, DDPStrategy):
            mesh = init_device_mesh(self.device.type, (self.trainer.world_size,))
            self.step = with_options(self.step, mesh=mesh, shard=self._shard)
        self._state, self._is_stale = self.step.init(self.nets), False
        return _StateOptimizer(self)

    def manual_backward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("A step ignores .grad. Give the loss to make_train_step, and call self.advance(batch).")

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if outputs and not self._has_advanced:
            warn("training_step returned a loss without calling self.advance, so nothing was trained.")

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self.sync()
        return super().state_dict(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        """Lightning calls this before each validation, even if a subclass overrides the validation hooks."""
        self.sync()
        return super().train(mode)

    def cpu(self) -> Self:
        """Lightning calls this at the end of `fit`, also after an error. The state follows the modules."""
        has_failed = self._trainer is not None and self._trainer.interrupted
        if not (self._shard and has_failed):  # the other ranks might never join the gather
            self.sync()
        if self._state is not None and self.device.type != "cpu" and not self._shard:
            self._state = self._state.to("cpu")
        return super().cpu()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Accept a checkpoint from the base class that ftrain 0.1's manual gave: tensors by path, at the top level."""
        if _CHECKPOINT in checkpoint:
            checkpoint["optimizer_states"] = [{_CHECKPOINT: checkpoint[_CHECKPOINT]}]

    def _check_trainer(self) -> None:
        trainer = self.trainer
        if trainer.precision != "32-true":
            raise ValueError(
                f"StepModule can't honour Trainer(precision={trainer.precision!r}). Leave that out, and give the "
                "precision to make_train_step."
            )
        if type(trainer.strategy) not in (SingleDeviceStrategy, DDPStrategy):
            raise ValueError(
                f"StepModule can't honour Trainer(strategy=...), which is {type(trainer.strategy).__name__}. Use "
                "strategy='ddp'. To shard the state, pass shard= to StepModule."
            )
        if trainer.strategy.model is not self:
            raise RuntimeError(f"{type(self).__name__}.configure_callbacks must call the base class's too.")
        if self._compiler_ctx is not None:
            raise ValueError("torch.compile can't trace an ftrain step. Compile `nets` instead, or pass jit=True.")

    def _check_callbacks(self) -> None:
        given = self.trainer.callbacks  # type: ignore[attr-defined]
        for owner in (self, *given):
            if hook := next((hook for hook in _GRADIENT_HOOKS if is_overridden(hook, owner)), None):
                raise ValueError(
                    f"{type(owner).__name__}.{hook} would see no gradients, since a step leaves none in .grad. Clip "
                    "with a stage of the spec, and log info.grad_norm or info.leaf_norms."
                )
        for callback in given:
            if isinstance(callback, callbacks.WeightAveraging) and not self.sync_every_step:
                raise ValueError(f"{type(callback).__name__} needs sync_every_step = True. Or use optim.ema instead.")
            for kind, remedy in _REFUSED_CALLBACKS.items():
                if isinstance(callback, kind):
                    raise ValueError(f"{type(callback).__name__} would have no effect on an ftrain step. {remedy}")


class _StateOptimizer(torch.optim.Optimizer):
    """Trains nothing. Its state dict is an ftrain checkpoint, so Lightning saves and resumes the state as it would any
    optimizer's: `save_weights_only` leaves the state out, and `load_from_checkpoint` ignores it."""

    def __init__(self, module: StepModule) -> None:
        super().__init__([torch.zeros((), requires_grad=True)], {})
        self._module = module

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return closure() if closure else None

    def state_dict(self) -> dict[str, Any]:
        module = self._module
        if not module.trainer.is_global_zero and not module._shard:
            return {}
        with tempfile.TemporaryDirectory() as folder:
            save(path := Path(folder, "state"), module.state, frozen=False)
            return {_CHECKPOINT: torch.from_numpy(np.fromfile(path, np.uint8))} if path.exists() else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        module, saved = self._module, state_dict.get(_CHECKPOINT)
        if saved is None:
            raise ValueError(
                "The checkpoint has no ftrain state to resume from. To start from its weights alone, make the module "
                "with load_from_checkpoint, and call fit without ckpt_path."
            )
        if isinstance(saved, dict):
            module.state = _with_tensors(module.state, saved)
            return
        with tempfile.TemporaryDirectory() as folder:
            saved.cpu().numpy().tofile(path := Path(folder, "the state in ckpt_path"))
            module.state = load(path, like=module.state)


def _with_tensors(state: TrainState, saved: dict[tuple[Any, ...], Tensor]) -> TrainState:
    """Replace all the tensors of `state` except its weights and buffers with the saved tensors of the same paths."""
    if saved.keys() != {path for path in tree.paths(state) if path[0] not in ("params", "buffers")}:
        raise ValueError("The checkpoint's optimizer state doesn't fit this step. Resume with the step that saved it.")
    return tree.map_with_path(lambda path, leaf: saved[path].to(leaf, copy=True) if path in saved else leaf, state)
