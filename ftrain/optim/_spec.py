"""The base classes of specs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor

from . import _protocol
from ._hyper import check_hyper, declared
from ._program import Part, Program


@dataclass(frozen=True)
class Spec(ABC):
    """The description of an optimizer. Give it to `make_train_step`, or use it alone as in optax.

    >>> spec, params = optim.sgd(0.5), {"w": torch.ones(2)}
    >>> updates, opt_state = spec.update({"w": torch.ones(2)}, spec.init(params), params)
    >>> optim.apply_updates(params, updates)
    {'w': tensor([0.5000, 0.5000])}
    """

    def __post_init__(self) -> None:
        for name in declared(self):
            check_hyper(self, name, value := getattr(self, name))
            if isinstance(value, list):
                object.__setattr__(self, name, tuple(value))

    def init(self, params: Any) -> dict[str, dict[str, Any]]:
        """The first optimizer state for a pytree of tensors, by partition, slot and path."""
        return _protocol.init(self._program(), params)

    def update(
        self, grads: Any, opt_state: Mapping[str, Any], params: Any, **extra: Any
    ) -> tuple[Any, dict[str, dict[str, Any]]]:
        """The updates to add to `params`, and the next optimizer state. It changes none of its arguments.

        `extra` may hold `active` and `hyper`, as a step takes them, and hyperparameters by name. As in optax, the rest
        is ignored, and nothing is skipped: a gradient that isn't finite gives an update that isn't.
        """
        return _protocol.update(self._program(), grads, opt_state, params, extra)

    def _check_override(self, name: str, value: Any) -> None:  # noqa: B027
        """Refuse a value in `hyper=` that needs a slot that this spec does not keep."""

    @abstractmethod
    def _program(self) -> Program: ...


@dataclass(frozen=True)
class Rule(Spec):
    """The maths of an elementwise optimizer, written once.

    The same three methods run per leaf, over packed buffers and compiled. They know nothing of packing, devices,
    skipping or donation, and see a complex leaf as pairs of reals.
    """

    role: ClassVar[Literal["gradient", "optimizer"]] = "optimizer"
    """What `apply` gives: a new gradient for the next rule, or the new weights."""

    def slots(self, param: Tensor) -> dict[str, Tensor]:
        """The first value of each slot, shaped like `param`."""
        return {}

    def coefficients(self, h: Mapping[str, Any]) -> dict[str, Tensor]:
        """The scalars that `apply` needs, from the hyperparameters and `h["step"]`, the leaf's update number from 1.

        This runs in float64, before anything is rounded to the weights' dtype.
        """
        return dict(h)

    @abstractmethod
    def apply(
        self, grad: Tensor, param: Tensor, slots: Mapping[str, Tensor], c: Mapping[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The new weights (or gradient) and slots, out of place. Hyperparameters come from `c`, not from `self`."""

    def _program(self) -> Program:
        return Program((Part(rules=(self,)),))
