"""Specs that add something to another: an average, slow weights, a sharper gradient, rates by layer."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .._paths import Index
from .._selectors import select_some
from ._compose import each_trained
from ._hyper import Hyper, hyperparameter
from ._program import Part, Program
from ._rule import Result, Rule, Slots
from ._spec import Spec, program_of


def _wrapped(wrapper: Any, change: Callable[[Part], Part]) -> Program:
    name = type(wrapper).__name__
    program = program_of(wrapper.spec, f"The first argument of {name}")
    if not program.trained or any(part.optimizer is None for part in program.trained.values()):
        raise ValueError(f"{name} wraps an optimizer, as in optim.{name}(optim.adamw(3e-4), ...), but got none.")
    if any(type(stage) is type(wrapper) for part in program.parts for stage in part.stages):
        raise ValueError(f"{name} is applied twice to the same optimizer. Keep one.")
    return each_trained(program, change)


@dataclass(frozen=True)
class _After(Rule):
    """A wrapper that is itself the last rule of each partition that it wraps."""

    role = "weights"
    spec: Spec

    def __post_init__(self) -> None:
        super().__post_init__()
        self._program()

    def _program(self) -> Program:
        return _wrapped(self, lambda part: replace(part, after=(*part.after, self)))


@dataclass(frozen=True)
class ema(_After):
    """`spec`, keeping an exponential moving average of the weights. It starts at the first weights.

        average = decay * average + (1 - decay) * w

    It moves with every applied update of its partition, and never on a skip. `bind(state, averaged=True)` and
    `write_back(state, averaged=True)` give it. For a warm-up, make `decay` a schedule.

    >>> spec = optim.ema(optim.adamw(3e-4), decay=0.999)
    """

    decay: Hyper = hyperparameter(0.999, high=1, with_high=True)

    def slots(self, param: Tensor) -> dict[str, Tensor]:
        return {"average": param}

    def coefficients(self, h: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"intake": 1 - h["decay"]}

    def apply(self, grad: Tensor, param: Tensor, slots: Slots, c: Slots) -> Result:
        return param, {"average": slots["average"] + c["intake"] * (param - slots["average"])}


@dataclass(frozen=True)
class lookahead(_After):
    """`spec`, with slow weights (Zhang et al., 2019). After every `k` applied updates:

        w = slow = slow + alpha * (w - slow)

    >>> spec = optim.lookahead(optim.radam(1e-3), k=5, alpha=0.5)
    """

    k: int = 5
    alpha: Hyper = hyperparameter(0.5, high=1, with_high=True)

    def __post_init__(self) -> None:
        if isinstance(self.k, bool) or not isinstance(self.k, int) or self.k < 1:
            raise ValueError(f"lookahead's k must be a whole number, at least 1, not {self.k!r}.")
        super().__post_init__()

    def slots(self, param: Tensor) -> dict[str, Tensor]:
        return {"slow": param}

    def coefficients(self, h: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"sync": h["step"] % self.k == 0, "alpha": h["alpha"]}

    def apply(self, grad: Tensor, param: Tensor, slots: Slots, c: Slots) -> Result:
        met = slots["slow"] + c["alpha"] * (param - slots["slow"])
        return torch.where(c["sync"] > 0, met, param), {"slow": torch.where(c["sync"] > 0, met, slots["slow"])}


@dataclass(frozen=True)
class sam(Spec):
    """Sharpness-aware minimization (Foret et al., 2021): `spec`, on the gradient at the weights

        w + rho * g / |g|          # adaptive (Kwon et al., 2021): w + rho * w**2 * g / |w * g|

    The loss runs twice in a step, on the same random numbers. The buffers, `info.loss` and `info.aux` are the first
    pass's, and `info.grad_norm` is the second's. An overflow in either is one skip.

    >>> spec = optim.sam(optim.sgd(0.1, momentum=0.9), rho=0.05)
    """

    spec: Spec
    rho: Hyper = hyperparameter(0.05)
    adaptive: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._program()

    def _program(self) -> Program:
        return _wrapped(self, lambda part: replace(part, ascent=self))


@dataclass(frozen=True)
class layerwise(Spec):
    """`spec`, with each leaf's learning rate multiplied by a factor, which is found at `init`.

    Args:
        spec: An optimizer, a chain or a partition.
        factors: `{glob: factor}`, where the first glob that takes a leaf counts and the others' factor is 1, or a
            function `(path, leaf) -> factor`.

    >>> spec = optim.layerwise(optim.adamw(1e-4), {"embeddings.*": 0.1, "head.*": 10})
    """

    spec: Spec
    factors: Mapping[str, float] | Callable[[str, Tensor], float]

    def __post_init__(self) -> None:
        if isinstance(self.factors, Mapping):
            object.__setattr__(self, "factors", {glob: _factor(glob, value) for glob, value in self.factors.items()})
        elif not callable(self.factors):
            raise TypeError("layerwise takes {glob: factor} or a function (path, leaf) -> factor.")
        self._program()

    def _rates(self, index: Index, leaves: Sequence[Tensor]) -> list[float]:
        if not isinstance(self.factors, Mapping):
            return [_factor(path, self.factors(path, leaf)) for path, leaf in zip(index.paths, leaves)]
        found: dict[int, float] = {}
        for glob, factor in self.factors.items():
            found = dict.fromkeys(select_some(glob, index, leaves, "layerwise's glob"), factor) | found
        return [found.get(i, 1.0) for i in range(len(leaves))]

    def _program(self) -> Program:
        def change(part: Part) -> Part:
            assert part.optimizer is not None
            if part.optimizer.scope in ("global", "external") or "lr" not in part.optimizer._hyperparameters:
                raise ValueError(f"{part.optimizer._kind()} has no learning rate for each leaf. Use optim.partition.")
            return replace(part, rates=(*part.rates, self._rates))

        return _wrapped(self, change)


def _factor(where: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"layerwise's factor for {where!r} must be a finite number, at least 0, not {value!r}.")
    return float(value)
