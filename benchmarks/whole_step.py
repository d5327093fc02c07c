"""A whole float32 step of a 6-layer transformer, beside a plain torch loop with fused AdamW."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ftrain import make_train_step, optim

from .measure import peak_in_new_process, race, reset_peak, resident, show, show_machine
from .models import Transformer, next_token_loss

BASELINE = "torch loop"


def torch_loop(model: torch.nn.Module, tokens: torch.Tensor) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def run() -> None:
        next_token_loss(model, tokens).backward()
        optimizer.step()
        optimizer.zero_grad()

    return run


def ftrain_loop(model: torch.nn.Module, tokens: torch.Tensor, **options: Any) -> Callable[[], None]:
    step = make_train_step(next_token_loss, optim.adamw(1e-4), **options)
    state = step.init(model)

    def run() -> None:
        nonlocal state
        state, _ = step(state, tokens)

    return run


LOOPS: dict[str, Callable[..., Callable[[], None]]] = {
    BASELINE: torch_loop,
    "ftrain, default": ftrain_loop,
    "ftrain, donated": partial(ftrain_loop, donate=True),
}


def build(name: str) -> Callable[[], None]:
    torch.manual_seed(0)
    return LOOPS[name](Transformer(), torch.randint(1024, (16, 129)))


def peak_memory(name: str) -> float:
    """From before the model is built. A first run, thrown away, has loaded the libraries and compiled."""
    build(name)()
    before = resident()
    reset_peak()
    run = build(name)
    for _ in range(4):
        run()
    return resident("VmHWM") - before


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(peak_memory(sys.argv[1]))
    else:
        show_machine()
        times = race({name: build(name) for name in LOOPS}, rounds=6, calls=2)
        peaks = {name: peak_in_new_process(__spec__.name, name) for name in LOOPS}
        rows = [
            (
                name,
                f"{1e3 * time:.0f}",
                f"{times[BASELINE] / time:.2f}x",
                f"{peak:.0f}",
                f"{peak / peaks[BASELINE]:.2f}x",
            )
            for (name, time), peak in zip(times.items(), peaks.values())
        ]
        show("16 sequences of 128 tokens, 5.3M values", ("step", "ms", "speed", "peak MB", "memory"), rows)
