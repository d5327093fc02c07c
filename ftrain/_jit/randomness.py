"""Random numbers in a trace. The graph draws them all from one seeding, and records no seeding of its own.

Activation checkpointing and SAM rewind the generator, to draw the same numbers again. So that a trace can tell, the CPU
generator's seed serves as a clock: each draw moves it on, and a draw at a time seen before takes the earlier result.
"""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import tree
from .._base import internals
from .._base.generators import fold_in
from .._grad.guard import UnsupportedLossError

_BLIND = ("rand", "uniform", "exponential", "bernoulli_.float", "bernoulli.p", "normal_.", "normal.float_float")
"""The beginnings of the names of the draws that look at no tensor's values."""


class Draws(internals.DispatchMode):
    """`same_weights` is whether a rewound generator meets the same values again, as it does except under SAM."""

    def __init__(self, same_weights: bool) -> None:
        super().__init__()
        self.same_weights, self.drawn = same_weights, dict[int, tuple[Any, Any]]()
        self._times: set[int] | None = None
        """Inside a loss, the times that ftrain's own seeding leads to."""

    def watching(self, loss_fn: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any) -> Any:
            self._times = {torch.initial_seed()}
            try:
                with no_host_draws("The loss"):
                    return loss_fn(*args)
            finally:
                self._times = None

        return watched

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs)
        named = internals.named_arguments(func, args, kwargs)
        if named.get("dropout_p") == 0 or named.get("train") is False or named.get("training") is False:
            return func(*args, **kwargs)
        now = torch.initial_seed()
        if named.get("generator") is not None or (self._times is not None and now not in self._times):
            raise UnsupportedLossError(
                "The loss seeds a generator, or uses one of its own, and a trace can't record that. Pass the numbers "
                'in as a tensor, leave the seeding to the step, or use jit="auto".'
            )
        torch.default_generator.manual_seed(later := fold_in(now))
        if self._times is not None:
            self._times.add(later)
        what = func, [t.shape for t in args if isinstance(t, Tensor)]
        if now not in self.drawn:
            result = func(*args, **kwargs)
            self.drawn[now] = what, _copied(result)
            return result
        return self._repeat(func, named, *self.drawn[now]) if what == self.drawn[now][0] else func(*args, **kwargs)

    def _repeat(self, func: Any, named: Mapping[str, Any], what: Any, result: Any) -> Any:
        if func is torch.ops.aten.native_dropout.default:
            return named["input"] * result[1] * (0.0 if named["p"] == 1 else 1 / (1 - named["p"])), result[1].clone()
        if not self.same_weights and not func.__name__.startswith(_BLIND):
            raise UnsupportedLossError(
                f"sam evaluates the loss twice on the same random numbers, which a trace can't do for {func.__name__}. "
                'Use jit="auto".'
            )
        return named["self"].copy_(result) if func.__name__.partition(".")[0].endswith("_") else _copied(result)


@contextmanager
def no_host_draws(subject: str) -> Iterator[None]:
    before = _host_generators()
    yield
    if _host_generators() != before:
        raise UnsupportedLossError(
            f"{subject} draws from Python's or NumPy's generator, and with jit=True that one draw would serve every "
            'step. Draw with torch.rand and choose with torch.where, or use jit="auto".'
        )


def _copied(result: Any) -> Any:
    return tree.map(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, result)


def _host_generators() -> Any:
    state: Any = np.random.get_state(legacy=False)
    return random.getstate(), [leaf.tobytes() if isinstance(leaf, np.ndarray) else leaf for leaf in tree.leaves(state)]
