"""`Stage`: the maths of one optimizer or transform, which is all that an update backend needs of an `optim.Rule`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal, TypeAlias

from torch import Tensor

from .hyper import Declared, declared_fields

Slots: TypeAlias = Mapping[str, Tensor]


Result: TypeAlias = tuple[Tensor, dict[str, Tensor]]


EXEMPTIONS = {"no_decay": "weight_decay", "no_trust": "trust_coefficient"}
"""The fields of a rule that are selectors, each with the hyperparameter that is 0 for the leaves that it takes."""


class Stage(ABC):
    """The methods that an `optim.Rule` overrides. `Rule` adds what makes a stage a spec: chaining and printing."""

    role: ClassVar[Literal["gradient", "optimizer", "weights"]] = "optimizer"
    """What `apply` gives: a gradient for the next stage, the new weights, or after the optimizer, amended weights.

    A `"weights"` rule runs on every leaf of its partition, reached or not, and must not read the gradient.
    """
    scope: ClassVar[Literal["elementwise", "leaf", "global", "external"]] = "elementwise"
    """`"elementwise"` if each value depends on the same place in the inputs alone, which lets it be fused. `"leaf"`
    if it needs whole leaves, for a norm or a shape."""
    _only_watches: ClassVar[bool] = False
    """Whether it is a `"weights"` rule that changes no weight. It then runs after all that do."""
    _reads_leaf: ClassVar[bool] = False
    """Whether `h` also has `"leaf"`, the leaf's number in the tree. Only with the scope `"leaf"`."""
    _reads_dtype: ClassVar[bool] = False
    """Whether its numbers depend on the dtype of the weights, which must then not be widened."""
    _not_maths: ClassVar[tuple[str, ...]] = tuple(EXEMPTIONS)
    """The fields, beside the hyperparameters, that its maths never reads. They don't get a kernel of their own."""

    @cached_property
    def _hyperparameters(self) -> dict[str, Declared]:
        return declared_fields(self)

    def slots(self, param: Tensor) -> dict[str, Tensor]:
        """The first value of each slot. An elementwise rule's are shaped like `param`."""
        return {}

    def scalars(self) -> dict[str, float]:
        """The first value of each number that is kept for each leaf, in float64."""
        return {}

    def coefficients(self, h: Mapping[str, Any]) -> dict[str, Tensor]:
        """The numbers that `apply` needs. This runs in float64, before anything is rounded to the weights' dtype.

        `h` has the hyperparameters, the `scalars`, and `"step"`, the leaf's update number from 1. Each is a tensor, 0-d
        or with a value for each leaf. A result with the name of a scalar becomes its next value. The default passes
        them all on, a tuple such as `betas` as `beta1` and `beta2`.
        """
        flat = {name: value for name, value in h.items() if not isinstance(value, tuple)}
        tuples = {name.removesuffix("s"): value for name, value in h.items() if isinstance(value, tuple)}
        return flat | {f"{name}{k}": item for name, value in tuples.items() for k, item in enumerate(value, 1)}

    @abstractmethod
    def apply(self, grad: Tensor, param: Tensor, slots: Slots, c: Slots) -> Result:
        """The new weights (or gradient) and every new slot, out of place. Hyperparameters come from `c`, not `self`."""

    def check(self, path: str, param: Tensor) -> None:  # noqa: B027
        """At `init`: raise a ValueError for a leaf that this rule can't take."""

    def _check_later_stages(self, rules: Sequence["Stage"]) -> None:  # noqa: B027
        """Refuse the stages that get this one's gradient in a chain, if they would make nonsense of it."""

    def _check_amendment(self, name: str) -> None:  # noqa: B027
        """Refuse a later rule or an overlapping partition, if nothing else may move this optimizer's weights."""

    def _kind(self) -> str:
        return type(self).__name__
