"""Makes the passes of a diagnosis draw the random numbers that the step does."""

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
    """With `jit=True` a step is seeded once, and each loss and microbatch goes on where the one before stopped."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.generators = TorchGenerators(devices)
        self.starts: dict[int, list[Tensor]] = {}
        """By the seed that an eager step gives that loss and microbatch."""
        self.latest: tuple[int, list[Tensor]] | None = None

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            if (seed := torch.initial_seed()) not in self.starts:
                self.starts[seed] = self.latest[1] if self.latest else self.generators.get_state()
            self.generators.set_state(self.starts[seed])
            result = function(*args)
            if seed == next(reversed(self.starts)) and (not self.latest or self.latest[0] != seed):
                self.latest = (seed, self.generators.get_state())
            return result

        return call


class HalfDraws(internals.DispatchMode):
    """From one seed, a draw may give other numbers in half precision than in float32.

    So this notes which of the step's draws are in half precision, and has the float32 pass make them so too. A draw is
    known by the generators' state before it, which also finds its repetition in a checkpointed block.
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
