"""The bases of the specs that do maths."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, TypeAlias

from torch import Tensor, nn

from .._selectors import check_selector
from ._probe import check_rule
from ._program import Part, Program
from ._spec import Spec
from ._traits import EXEMPTIONS

Slots: TypeAlias = Mapping[str, Tensor]
Result: TypeAlias = tuple[Tensor, dict[str, Tensor]]


@dataclass(frozen=True)
class Rule(Spec):
    """The maths of an optimizer, or of one stage of a chain, written once.

    Subclass it as a frozen dataclass, declare hyperparameters with `optim.hyperparameter`, and write `apply`. The same
    methods then run per leaf, over packed buffers and compiled. They know nothing of packing, devices, skipping or
    donation, and see a complex leaf as pairs of reals.

    A field `no_decay`, if there is one, is a selector of the leaves for which `weight_decay` is 0, and `no_trust` is
    one for `trust_coefficient`.
    """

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

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        """Catches torch.optim's habit here, since `__init__` would only complain of two values for `lr`."""
        if args and _are_parameters(args[0]):
            raise TypeError(
                f"{cls.__name__} takes no parameters: a spec only describes the update. Give the model to "
                "make_train_step(loss_fn, spec).init(model). For parameter groups, use optim.partition."
            )
        return super().__new__(cls)

    def __post_init__(self) -> None:
        super().__post_init__()
        for field, name in EXEMPTIONS.items():
            if (selector := getattr(self, field, None)) is not None:
                check_selector(selector, field)
                if name not in self._hyperparameters:
                    raise TypeError(f"{self._kind()} has {field}, but no {name} declared by optim.hyperparameter.")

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

    def check(self, path: str, param: Tensor) -> None:
        """At `init`: raise a ValueError for a leaf that this rule can't take."""

    def _check_followers(self, rules: Sequence["Rule"]) -> None:
        """Refuse the stages that get this one's gradient in a chain, if they would make nonsense of it."""

    def _check_amendment(self, name: str) -> None:
        """Refuse a later rule or an overlapping partition, if nothing else may move this optimizer's weights."""

    def _kind(self) -> str:
        return type(self).__name__

    def _program(self) -> Program:
        part = Part(after=(self,)) if self.role == "weights" else Part(rules=(self,))
        if not type(self).__module__.startswith("ftrain."):
            check_rule(self, part)
        return Program((part,))


@dataclass(frozen=True)
class GlobalRule(Rule):
    """A rule that sees all the reached leaves of its partition at once."""

    scope: ClassVar[Literal["global"]] = "global"

    def _shared(self) -> dict[str, float]:
        """The first value of each number that is kept for the whole partition, in float64."""
        return {}

    @abstractmethod
    def _apply_all(
        self,
        grads: Sequence[Tensor],
        params: Sequence[Tensor],
        slots: Sequence[Slots],
        c: Sequence[Slots],
        shared: Slots,
    ) -> tuple[list[Result], dict[str, Tensor]]:
        """What `apply` would give for each leaf, and the new shared numbers. There is at least one leaf."""

    def apply(self, grad: Tensor, param: Tensor, slots: Slots, c: Slots) -> Result:
        raise TypeError(f"{type(self).__name__} needs all its leaves at once.")


def _are_parameters(value: Any) -> bool:
    if isinstance(value, list) and value:
        return isinstance(value[0], dict) or (isinstance(value[0], Tensor) and value[0].numel() > 1)
    return isinstance(value, nn.Module | Iterator)
