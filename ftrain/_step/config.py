"""Validates and holds the arguments of `make_train_step`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch.distributed.device_mesh import DeviceMesh

from .._base.errors import describe, listing, unknown
from .._base.precision import Policy
from .._base.selectors import check_selector
from .._distributed.initial_state import Shard
from .._grad.objective import Autodiff, LossSpec
from .._grad.per_example import ClipPerExample
from .._modules.mutable import Mutable
from .._optim_core.resolved import ResolvedSpec
from .._state.loss_scale import LossScale


@dataclass(frozen=True)
class StepConfig:
    losses: tuple[LossSpec, ...]
    resolved: ResolvedSpec
    policy: Policy
    loss_scale: LossScale
    batch_weight: Callable[..., Any] | None
    per_example: ClipPerExample | None
    unused: Literal["skip", "zero"]
    jit: bool | Literal["update", "auto"]
    donate: bool
    autodiff: Autodiff
    mesh: Any
    shard: Shard
    arguments: tuple[Any, ...] | None = None
    """The loss and the spec as passed to `make_train_step`. None in a step pickled by the first release."""
    mutable: Mutable = Mutable()

    def __post_init__(self) -> None:
        choices: dict[str, tuple[Any, ...]] = {
            "unused": ("skip", "zero"),
            "jit": (False, "update", True, "auto"),
            "donate": (False, True),
            "autodiff": ("auto", "func", "autograd"),
            "shard": (None, "optimizer", "params"),
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {listing(allowed)}, not {getattr(self, name)!r}.")
        if self.batch_weight is not None and not callable(self.batch_weight):
            raise TypeError(
                f"batch_weight must be a function from a batch to a number, not {describe(self.batch_weight)}."
            )
        if self.per_example is not None and not isinstance(self.per_example, ClipPerExample):
            raise TypeError(f"per_example must be an ftrain.ClipPerExample or None, not {describe(self.per_example)}.")
        if self.per_example and self.batch_weight:
            raise ValueError(
                "per_example weighs all examples alike, so it can't be combined with batch_weight. Weigh an example "
                "inside loss_fn, before it is clipped."
            )
        if self.mutable.selector is not None:
            check_selector(self.mutable.selector, "mutable")
        self._check_mesh()
        if not self.resolved.partitioned and self.resolved.partitions[0].polyak_source:
            raise ValueError("polyak follows another partition, so it belongs in an optim.partition beside that one.")
        if not self.resolved.trained:
            raise ValueError("The spec freezes every leaf. Give at least one partition an optimizer.")
        for name, partition in self.resolved.trained.items():
            subject = f"Partition {name!r}" if self.resolved.partitioned else "The spec"
            if partition.optimizer is None:
                raise ValueError(f"{subject} has no optimizer. End its chain with one, such as optim.sgd(0.1).")
            if self.jit is True and partition.optimizer.scope == "external":
                raise ValueError(
                    f"{subject} runs a torch.optim optimizer, which reads values on the host, so jit=True can't trace "
                    'it. Use an optimizer of ftrain\'s own, or jit="auto".'
                )

    @property
    def agreed_options(self) -> dict[str, Any]:
        """The options that must match on all ranks, keyed by their label in the mismatch error."""
        return {
            "the precision": repr((self.policy.compute, self.loss_scale)),
            "the options": (self.shard, self.unused, self.batch_weight is not None),
        }

    def _check_mesh(self) -> None:
        if self.mesh is None:
            if self.shard:
                raise ValueError(
                    f"shard={self.shard!r} needs a mesh. Pass mesh=init_device_mesh(device_type, (ranks,))."
                )
            return
        if not isinstance(self.mesh, DeviceMesh):
            raise TypeError(f"mesh must be a DeviceMesh, from init_device_mesh, not {describe(self.mesh)}.")
        if self.mesh.get_coordinate() is None:
            raise ValueError("This rank is not in the mesh. Make and call the step only on the ranks that are.")
        if self.jit is True:
            raise ValueError(
                'jit=True can\'t trace collectives. With a mesh use jit="auto", and torch.compile the model.'
            )
        if self.per_example:
            raise ValueError("per_example can't be combined with a mesh. Use Microbatches in one process.")
        if self.shard == "params" and self.autodiff == "func":
            raise ValueError(
                'shard="params" gathers weights in the backward pass, which needs autodiff="autograd" or "auto".'
            )


def read_losses(loss_fn: Any, resolved: ResolvedSpec) -> tuple[LossSpec, ...]:
    if not isinstance(loss_fn, Mapping):
        _check_callable(loss_fn, "loss_fn")
        return (LossSpec(None, loss_fn, tuple(resolved.trained)),)
    if not resolved.partitioned:
        raise ValueError("A dict of losses needs an optim.partition(...) whose names are its keys.")
    losses = []
    for key, function in loss_fn.items():
        _check_callable(function, f"The loss {key!r}")
        names = key if isinstance(key, tuple) and key else (key,)
        for name in names:
            if name not in resolved.trained:
                raise unknown("trained partition", name, resolved.trained)
        losses.append(LossSpec(key, function, tuple(name for name in resolved.trained if name in names)))
    if idle := [name for name in resolved.trained if not any(name in loss.partitions for loss in losses)]:
        raise ValueError(
            f"No loss trains the partition {listing(idle)}. Give it a loss, add its name to a loss's key as a tuple, "
            "or make it optim.frozen()."
        )
    return tuple(losses)


def _check_callable(function: Any, what: str) -> None:
    if not callable(function):
        raise TypeError(f"{what} must be a function (params, *args) -> loss, not {describe(function)}.")
