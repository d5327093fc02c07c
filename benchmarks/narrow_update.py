"""`step.update` on narrow state, beside the wide update and the 8-bit AdamW of torchao and of bitsandbytes."""

import bitsandbytes
import torch
import torchao.optim

from ftrain import Policy

from . import updaters
from .measure import race, show, show_machine
from .models import gpt_shapes

WIDTHS = [(32, 32), (32, 16), (32, 8), (24, 8), (16, 8)]
PEERS = {"torchao": torchao.optim.AdamW8bit, "bitsandbytes": bitsandbytes.optim.AdamW8bit}

if __name__ == "__main__":
    show_machine()
    shapes = gpt_shapes()
    runners = {
        f"ftrain, {masters} and {slots} bits": updaters.ftrain_update(
            shapes, precision=Policy(torch.float16, master_bits=masters, slot_bits=slots), donate=True
        )
        for masters, slots in WIDTHS
    }
    peers = {f"{name}, the 8-bit step alone": updaters.torch_bare_step(shapes, cls) for name, cls in PEERS.items()}
    times = race(runners | peers, rounds=5, calls=3)
    wide, fastest = next(iter(times.values())), min(map(times.__getitem__, peers))
    rows = [
        (name, f"{1e3 * time:.1f}", f"{time / wide:.2f}x", f"{fastest / time:.2f}x") for name, time in times.items()
    ]
    show("AdamW on the GPT-shaped tree", ("update", "ms", "time against wide", "speed against the faster peer"), rows)
