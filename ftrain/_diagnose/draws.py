"""Makes the passes of `diagnose` draw the same random numbers as the step."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from .._base import internals
from .._base.generators import TorchGenerators
from .._base.tensors import HALF_DTYPES

_FILLS = {"bernoulli_", "normal_", "uniform_", "exponential_", "cauchy_", "log_normal_"}
_FACTORIES = {"rand", "randn", "rand_like", "randn_like"}


class OneStream:
    """Reproduces the RNG of `jit=True`: seeded once per step, then continued across losses and microbatches."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.generators = TorchGenerators(devices)
        self.starts: dict[int, list[Tensor]] = {}
        """The generator states at the start of each loss and microbatch, keyed by the seed an eager step would use."""
        self.latest: tuple[int, list[Tensor]] | None = None

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if (seed := torch.initial_seed()) not in self.starts:
                self.starts[seed] = self.latest[1] if self.latest else self.generators.get_state()
            self.generators.set_state(self.starts[seed])
            result = function(*args, **kwargs)
            if seed == next(reversed(self.starts)) and (not self.latest or self.latest[0] != seed):
                self.latest = (seed, self.generators.get_state())
            return result

        return call


class HalfDraws(internals.DispatchMode):
    """Replays the step's half-precision random draws in the float32 pass.

    With the same seed, a random op may give different numbers in half precision than in float32. This mode records
    which draws were in half precision, and repeats them in that dtype. A draw is identified by the generator state
    before it, which also matches its recomputation under activation checkpointing.
    """

    def __init__(self, devices: Iterable[torch.device]) -> None:
        super().__init__()
        self.generators, self.dtypes, self.is_recording = TorchGenerators(devices), dict[int, torch.dtype](), True

    def recording(self) -> Self:
        self.is_recording = True
        return self

    def repeating(self) -> Self:
        self.is_recording = False
        return self

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__.partition(".")[0]
        if name not in _FILLS and name not in _FACTORIES and name != "native_dropout":
            return func(*args, **kwargs)
        states = [given.get_state()] if (given := kwargs.get("generator")) is not None else self.generators.get_state()
        key = hash((name, *(state.numpy().tobytes() for state in states)))
        dtype = kwargs.get("dtype") or (args[0].dtype if isinstance(args[0], Tensor) else torch.get_default_dtype())
        if self.is_recording and dtype in HALF_DTYPES:
            self.dtypes[key] = dtype
        if self.is_recording or dtype != torch.float32 or key not in self.dtypes or "out" in kwargs:
            return func(*args, **kwargs)
        if name in _FACTORIES:
            return func(*args, **{**kwargs, "dtype": self.dtypes[key]}).float()
        drawn = func(torch.ones_like(args[0], dtype=self.dtypes[key]), *args[1:], **kwargs)
        if name in _FILLS:
            return args[0].copy_(drawn)
        is_off = args[2] is False or args[1] == 1
        return args[0] * drawn[1] * (1.0 if is_off else 1 / (1 - args[1])), drawn[1]
