"""`Trainer`: a `transformers.Trainer` that trains with an ftrain step. It needs the `huggingface` extra."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from transformers import TrainerCallback, TrainingArguments

from . import optim
from ._base.errors import describe, listing, warn
from ._base.interrupts import defer_sigint
from ._checkpoint import load, save
from ._grad.microbatches import Microbatches
from ._interop.bind import write_back
from ._interop.following import FollowedOptimizer, with_slots_of
from ._state.train_state import TrainState
from ._step.api import TrainStep, make_train_step
from ._step.info import Info

__all__ = ["Trainer"]

_STATE_FILE = "ftrain.safetensors"
_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adafactor", "adagrad", "rmsprop", "sgd")
_USE_SHARD = "To shard the state, pass step_options={'shard': 'optimizer'} or {'shard': 'params'}."
_NO_DDP = "The step exchanges the gradients and buffers itself, without DDP."
_REFUSED = {
    "deepspeed": _USE_SHARD,
    "fsdp": _USE_SHARD,
    "parallelism_config": _USE_SHARD,
    "ddp_broadcast_buffers": _NO_DDP,
    "ddp_bucket_cap_mb": _NO_DDP,
    "enable_jit_checkpoint": "It saves between an update and the count of that update. Use save_steps.",
}
_REPLACED_BY_A_SPEC = (
    *("optim", "optim_args", "optim_target_modules", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay"),
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "max_grad_norm"),
)
_STEP_EVENTS = {"on_step_begin", "on_substep_end", "on_optimizer_step", "on_step_end"}
_LOOP_METHODS = set(dir(transformers.Trainer)) - {"compute_loss"}
"""A user's override of one of these may read the model between steps. `compute_loss` runs inside a step."""
_SET_BY_THE_TRAINER = ("mesh", "batch_weight", "shared", "per_example")


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` whose training steps are ftrain steps. It takes the same arguments, and two more.

    The optimizer, schedule, clip, accumulation and precision come from `TrainingArguments`, and the loss from
    `compute_loss`. An argument that a step can't honour raises an error that names it.

    Args:
        opt_spec: A spec from `ftrain.optim`. It replaces the arguments' optimizer, schedule and clip.
        step_options: More keywords for `make_train_step`, such as `mutable`, `shard`, or `precision` for a `Policy`.
    """

    step: TrainStep[Info]
    """The step, from the first batch of `train` on."""
    train_state: TrainState
    """The step's state. `state` is transformers' own `TrainerState`."""
    info: Info
    """The last step's metrics, such as its loss scale."""

    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        *more: Any,
        opt_spec: optim.Spec | None = None,
        step_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(opt_spec, optim.Spec | None):
            raise TypeError(f"opt_spec must be a spec from ftrain.optim, not {describe(opt_spec)}.")
        self._opt_spec, self._step_options = opt_spec, dict(step_options or {})
        if taken := [name for name in _SET_BY_THE_TRAINER if name in self._step_options]:
            raise ValueError(f"step_options can't have {listing(taken)}: the Trainer makes the batches and the loss.")
        self._followed: FollowedOptimizer | None = None
        self._microbatches: list[dict[str, Any]] = []
        self._checkpoint: str | None = None
        self._has_started = self._is_stale = False
        self._new_steps = 0
        super().__init__(model, args, *more, **kwargs)
        if opt_spec is not None and (self.optimizer or self.lr_scheduler or self.optimizer_cls_and_kwargs):
            raise ValueError("Give either opt_spec, or optimizers or optimizer_cls_and_kwargs. One would be ignored.")

    def create_accelerator_and_postprocess(self) -> None:
        """Leave the loss scale and the exchange of gradients to the step. Autocast stays, for evaluation."""
        _check_arguments(self.args, has_spec=self._opt_spec is not None)
        super().create_accelerator_and_postprocess()
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            raise ValueError(f"ftrain's Trainer can't honour the launcher's DeepSpeed or FSDP settings. {_USE_SHARD}")
        prepare_model = self.accelerator.prepare_model
        self.accelerator.prepare_model = partial(prepare_model, evaluation_mode=True)
        self.accelerator.scaler = None

    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Tensor | int | None = None
    ) -> Tensor:
        """Collect the microbatches of one update. With the last of them, take the step and return the whole loss."""
        self._microbatches.append(dict(self._prepare_inputs(inputs)))
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        model.train()
        if not self._has_started:
            self._start(model)
        parts, self._microbatches = self._microbatches, []
        batch = Microbatches(parts) if len(parts) > 1 else parts[0]
        hyper = self._followed.hyper() if self._followed else None
        with defer_sigint():  # so that a state which the step has returned is kept
            self.train_state, info = self.step(self.train_state, batch, num_items_in_batch, len(parts), hyper=hyper)
            self.info, self._is_stale, self._new_steps = info, True, self._new_steps + 1
        was_skipped = vars(self.optimizer)["_is_overflow"] = not info.applied  # accelerate holds the scheduler back
        if was_skipped and not info.loss.isfinite():
            warn("An update was skipped, because its loss is not finite. The log leaves that loss out.")
        if self._is_watched():
            self._sync()
        if (period := self.args.torch_empty_cache_steps) and self.state.global_step % period == 0:
            torch.cuda.empty_cache()
        return info.loss.to(self.args.device)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        self._sync()
        super().save_model(output_dir, _internal_call)

    def _loss(self, model: nn.Module, inputs: dict[str, Any], num_items: Tensor | int | None, parts: int) -> Tensor:
        """A microbatch's loss. The step takes the mean over the microbatches, so a share of the sum is scaled up."""
        with self.compute_loss_context_manager():
            loss: Any = self.compute_loss(model, dict(inputs), num_items_in_batch=num_items)
        if isinstance(labels := inputs.get("labels"), Tensor):  # a mean over no targets is NaN, but its gradient is 0
            loss = loss.masked_fill(loss.isnan() & (labels == -100).all().to(loss.device), 0)
        is_share = getattr(self, "loss_is_scaled_for_ga", None)
        if is_share is None:
            is_share = (self.model_accepts_loss_kwargs and num_items is not None) or self.compute_loss_func is not None
        return loss * parts if is_share else loss

    def _start(self, model: nn.Module) -> None:
        """Make the step and its state. By now the callbacks' `on_train_begin` has had its chance to edit the model."""
        args, spec, imported = self.args, self._opt_spec, None
        if spec is None:
            optimizer = vars(self.optimizer)["optimizer"]  # inside accelerate's wrapper
            self._followed = FollowedOptimizer(optimizer, per_group=isinstance(optimizer, transformers.Adafactor))
            spec, imported = self._followed.take_over(model, args.seed)
            if args.max_grad_norm > 0:
                spec = optim.chain(optim.clip_by_global_norm(args.max_grad_norm), spec)
                if others := self._followed.untrained(model):
                    warn(
                        f"The optimizer lacks {listing(others)}, whose gradient the stock Trainer would count in the "
                        "norm that it clips. This one doesn't. Set requires_grad=False there to make both agree."
                    )
        options: dict[str, Any] = {"precision": self.accelerator.mixed_precision.replace("no", "fp32"), "donate": True}
        if args.world_size > 1:
            options["mesh"] = init_device_mesh(args.device.type, (args.world_size,))
        self.step = make_train_step(self._loss, spec, **options | self._step_options)
        earlier = self._followed.earlier if self._followed else None
        seed = args.seed + (int(earlier.step) if earlier else 0)
        state = self.step.init(imported) if imported else self.step.init(model, seed=seed)
        if self._checkpoint and (file := Path(self._checkpoint, _STATE_FILE)).exists():
            state = _resume(file, state, model)
        elif self._checkpoint and not imported:
            warn(f"{self._checkpoint} has no optimizer state that fits this step, so the optimizer starts afresh.")
        elif earlier:  # the stock Trainer also keeps its optimizer's state from one `train` to the next
            state = with_slots_of(earlier, state)
        self.train_state, self._has_started = state, True

    def _sync(self) -> None:
        if self._is_stale:
            write_back(self.train_state)
            self._is_stale = False

    def _is_watched(self) -> bool:
        """Whether the user's code could read the model after any step, and not only after those that log or save."""
        overrides = _users_methods(self) & _LOOP_METHODS
        return bool(overrides) or any(_users_methods(each) & _STEP_EVENTS for each in self.callback_handler.callbacks)

    # The stock loop calls the methods below.

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        for callback in self.callback_handler.callbacks:
            if "on_pre_optimizer_step" in _users_methods(callback):
                raise ValueError(
                    f"ftrain's Trainer can't honour {type(callback).__name__}.on_pre_optimizer_step: a step leaves no "
                    "gradients in .grad. Change them with a stage of opt_spec, or read trainer.info in on_step_end."
                )
        self._checkpoint, self._microbatches, self._has_started = kwargs["resume_from_checkpoint"], [], False
        self._new_steps = 0
        self.callback_handler.callbacks.insert(0, _Sync(self._sync))
        try:
            return super()._inner_training_loop(*args, **kwargs)
        except BaseException:
            if not self._step_options.get("shard"):  # the other ranks might never join the gather
                self._sync()
            raise
        finally:
            self.remove_callback(_Sync)
            if self._followed and self._has_started:
                self._followed.keep(self.train_state)

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self._sync()
        return super()._evaluate(*args, **kwargs)

    def _clip_grad_norm(self, model: nn.Module) -> None:
        """The step has clipped."""

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Tensor:
        steps, self._new_steps = self._new_steps, 0
        if steps != 1 or any(param.grad is not None for param in model.parameters()):
            raise RuntimeError(
                f"{type(self).__name__}.training_step must call ftrain's training_step once, and run no backward pass "
                "of its own. Put your loss in compute_loss. Among the base classes, list ftrain's Trainer first."
            )
        return self.info.grad_norm

    def _get_learning_rate(self) -> float:
        if self._opt_spec is None or not self._has_started:
            return super()._get_learning_rate()
        rates = self.info.lr
        return float(next(iter(rates.values())) if isinstance(rates, dict) else rates)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self._has_started and (self.args.should_save or self._step_options.get("shard")):
            save(Path(output_dir, _STATE_FILE), self.train_state, frozen=False)


class _Sync(TrainerCallback):
    """Runs before the other callbacks, and gives the model the trained weights. Training ends with an epoch's end."""

    def __init__(self, sync: Callable[[], None]) -> None:
        self._sync = sync

    def on_log(self, *args: Any, **kwargs: Any) -> None:
        self._sync()

    on_epoch_end = on_log


def _users_methods(instance: object) -> set[str]:
    """The names that the user's own classes define for `instance`, without the special methods."""
    classes = (cls for cls in type(instance).__mro__ if cls.__module__.split(".")[0] not in ("transformers", "ftrain"))
    return {name for cls in classes for name in vars(cls) if not name.startswith("__")}


def _resume(file: Path, like: TrainState, model: nn.Module) -> TrainState:
    """Load the state. `model` has the weights from the checkpoint's other files, which should be the same."""
    loaded = {name: param.data for name, param in model.named_parameters()}
    write_back(state := load(file, like=like))
    trained = ((name, param) for name, param in model.named_parameters() if param.requires_grad)
    if changed := [name for name, param in trained if not torch.equal(param, loaded[name])]:
        warn(
            f"The model in {file.parent} has other values for {listing(changed)} than {file.name}, from which training "
            "goes on. To train that model, load it with from_pretrained, and don't resume."
        )
    return state


def _check_arguments(args: TrainingArguments, has_spec: bool) -> None:
    defaults = {field.name: field.default for field in fields(TrainingArguments)}
    for name, remedy in _REFUSED.items():
        if (value := getattr(args, name)) or (name == "ddp_broadcast_buffers" and value is not None):
            raise ValueError(f"ftrain's Trainer can't honour {name}={value!r}. {remedy}")
    if args.n_gpu > 1:
        raise ValueError(
            f"ftrain's Trainer can't use DataParallel, and this process sees {args.n_gpu} GPUs. Launch with torchrun, "
            "or choose one GPU with CUDA_VISIBLE_DEVICES."
        )
    if has_spec:
        given = [name for name in _REPLACED_BY_A_SPEC if getattr(args, name) not in (defaults[name], None, {})]
        if given:
            raise ValueError(
                f"opt_spec replaces the optimizer, the schedule and the clip, so {listing(given)} would be ignored. "
                "Leave that out of TrainingArguments, and give it to the spec."
            )
    elif (name := transformers.training_args.OptimizerNames(args.optim).value) not in _OPTIMIZERS:
        raise ValueError(
            f"ftrain's Trainer can't honour optim={name!r}. Choose one of {listing(_OPTIMIZERS, 9)}, or pass opt_spec. "
            "For 8-bit optimizer state, pass step_options={'precision': ftrain.Policy(torch.bfloat16, slot_bits=8)}."
        )
