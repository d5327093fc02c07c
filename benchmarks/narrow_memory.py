"""What `init`, `save` and `load` add to a process's peak memory, with narrow state and with wide."""

import gc
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

import ftrain
from ftrain import Policy, make_train_step, optim

from .measure import peak_in_new_process, reset_peak, resident, show, show_machine
from .memory import LAYERS, WIDTH, layered_model, loss_fn

CALLS = ["init(model)", "init(state)", "save", "load", "load of a wide file"]


def prepared(call: str, bits: tuple[int, int], layers: int, path: Path) -> Callable[[], object]:
    policy = Policy(torch.bfloat16, master_bits=bits[0], slot_bits=bits[1])
    step, wide = (make_train_step(loss_fn, optim.adamw(), each, donate=True, jit=False) for each in (policy, "bf16"))
    model = layered_model(layers)
    if call == "init(model)":
        return lambda: step.init(model)
    saver = wide if "wide" in call else step
    like, (state, _) = step.init(model), saver(saver.init(model), torch.randn(2, WIDTH))
    ftrain.save(path, state)
    ftrain.release(state)
    calls = {"init(state)": lambda: step.init(state), "save": lambda: ftrain.save(path, state)}
    return calls.get(call, lambda: ftrain.load(path, like))


def added_bytes(call: str, bits: tuple[int, int]) -> float:
    """For each weight, with the call's result. A smaller run, thrown away, has loaded the libraries."""
    with tempfile.TemporaryDirectory() as folder:
        prepared(call, bits, 1, Path(folder, "state"))()
        run = prepared(call, bits, LAYERS, Path(folder, "state"))
        gc.collect()
        before = resident()
        reset_peak()
        run()
        return (resident("VmHWM") - before) * 1e6 / (LAYERS * WIDTH**2)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(added_bytes(sys.argv[1], (int(sys.argv[2]), int(sys.argv[3]))))
    else:
        show_machine()
        rows = [
            (f"{bits[0]} and {bits[1]}", *(f"{peak_in_new_process(__spec__.name, call, *bits):.1f}" for call in CALLS))
            for bits in [(32, 32), (24, 8)]
        ]
        show("Bytes a weight that a call adds to the peak, under AdamW in bf16", ("bits", *CALLS), rows)
