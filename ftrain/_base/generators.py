"""The global random generators: deriving a seed, and seeding them for a block."""

import hashlib
import operator
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import internals
from .tensors import CPU

_python: Any = random.random.__self__  # type: ignore[attr-defined]
_python_in_c: Any = super(random.Random, _python)
_SAVE_PYTHON = (
    _python_in_c.getstate,
    partial(getattr, _python, "gauss_next"),
    partial(setattr, _python, "gauss_next", None),
)


def fold_in(*parts: Any) -> int:
    """Hash `parts` into a seed that is the same in every process and every release."""
    text = repr([_on_host(part) if isinstance(part, Tensor) else part for part in parts])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


def _on_host(tensor: Tensor) -> int | list[int]:
    """A tensor's value, or under vmap every member's, since the members share one generator."""
    with internals.outside_transforms():
        values = torch.func.debug_unwrap(tensor).flatten().tolist()
    return values[0] if len(set(values)) == 1 else values


class TorchGenerators:
    """torch's default generators on the CPU and on some devices."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.accelerators = [
            (torch.get_device_module(d), d) for d in devices if d != CPU and d.type not in ("cpu", "meta")
        ]

    def get_state(self) -> list[Tensor]:
        with internals.outside_transforms():
            return [torch.get_rng_state(), *(module.get_rng_state(device) for module, device in self.accelerators)]

    def set_state(self, states: Sequence[Tensor]) -> None:
        with internals.outside_transforms():
            torch.default_generator.set_state(states[0])
            for (module, device), state in zip(self.accelerators, states[1:]):
                module.set_rng_state(state, device)

    def reseed(self, seed: int) -> list[Tensor]:
        """Seed every generator, and return the states that they had."""
        cpu = torch.default_generator
        with internals.outside_transforms():
            states = _without_switching_threads(cpu.get_state, partial(cpu.manual_seed, seed))[:1]
            for module, device in self.accelerators:
                states.append(module.get_rng_state(device))
                with torch.accelerator.device_index(device.index):
                    module.manual_seed(seed)
        return states


@contextmanager
def fork_rng(seed: int, devices: Iterable[torch.device]) -> Iterator[None]:
    """Seed torch's, Python's and NumPy's global generators for a block, and restore them afterwards.

    A number that another thread drew between the saving and the seeding would be drawn again after the restoring, so
    each generator is saved and seeded in one move.
    """
    generators = TorchGenerators(devices)
    torch_states = generators.reseed(seed)
    python_state, python_gauss, *_ = _without_switching_threads(*_SAVE_PYTHON, partial(_python_in_c.seed, seed))
    with np.random.get_bit_generator().lock:  # type: ignore[attr-defined]
        numpy_state: Any = np.random.get_state(legacy=False)
        np.random.seed((seed >> 31) & 0xFFFFFFFF)  # the low bits would give torch's own stream again
    try:
        yield
    finally:
        generators.set_state(torch_states)
        _python_in_c.setstate(python_state)
        _python.gauss_next = python_gauss
        if numpy_state["bit_generator"] == "MT19937":  # NumPy reads its 624 words several times faster from a list
            numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
        np.random.set_state(numpy_state)


def _without_switching_threads(*functions: Callable[[], Any]) -> list[Any]:
    """Call functions written in C one after another. No bytecode runs between them, so the GIL is not handed over."""
    return list(map(operator.call, functions))
