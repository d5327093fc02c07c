"""Seeds every global generator for one evaluation of a loss, and puts each back."""

import hashlib
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import internals


def fold_in(*parts: Any) -> int:
    """A seed that is the same in every process, and unrelated to that of any other parts."""
    text = repr([_on_host(part) if isinstance(part, Tensor) else part for part in parts])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


def _on_host(tensor: Tensor) -> int | list[int]:
    """Under vmap there is a value for each member, and one generator for them all."""
    with internals.outside_transforms():
        values = torch.func.debug_unwrap(tensor).flatten().tolist()
    return values[0] if len(set(values)) == 1 else values


@contextmanager
def fork_rng(seed: int, devices: Iterable[torch.device]) -> Iterator[None]:
    """torch's generators on the CPU and on `devices`, Python's and NumPy's."""
    accelerators = [(torch.get_device_module(d), d) for d in devices if d.type not in ("cpu", "meta")]
    with internals.outside_transforms():
        cpu_state = torch.get_rng_state()
        device_states = [module.get_rng_state(device) for module, device in accelerators]
    python_state, numpy_state = random.getstate(), _numpy_state()
    try:
        torch.default_generator.manual_seed(seed)
        for module, device in accelerators:
            with torch.accelerator.device_index(device.index):
                module.manual_seed(seed)
        random.seed(seed)
        np.random.seed((seed >> 31) & 0xFFFFFFFF)  # the low bits would give torch's own stream again
        yield
    finally:
        with internals.outside_transforms():
            torch.set_rng_state(cpu_state)
            for (module, device), state in zip(accelerators, device_states):
                module.set_rng_state(state, device)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _numpy_state() -> Any:
    """NumPy restores its 624 words one by one, which is several times quicker from a list than from an array."""
    state: Any = np.random.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":
        state["state"]["key"] = state["state"]["key"].tolist()
    return state
