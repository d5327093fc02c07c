"""A float32 step on two ranks, beside DDP and FSDP2 with fused AdamW: time, optimizer state and peak memory."""

import gc
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import ftrain
from ftrain import make_train_step, optim, tree

from .measure import race, reset_peak, resident, show, show_machine
from .models import Transformer, next_token_loss

WIDTH, SEQUENCES = 512, 2

Loop = tuple[Callable[[], None], Callable[[], Any]]
"""One step, and the optimizer's state."""


def torch_loop(model: nn.Module, tokens: torch.Tensor) -> Loop:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def run() -> None:
        next_token_loss(model, tokens).backward()
        optimizer.step()
        optimizer.zero_grad()

    return run, lambda: list(optimizer.state.values())


def ddp(mesh: DeviceMesh, model: Transformer, tokens: torch.Tensor) -> Loop:
    return torch_loop(nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True), tokens)


def by_layer(model: Transformer, mesh: DeviceMesh) -> Transformer:
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp2(mesh: DeviceMesh, model: Transformer, tokens: torch.Tensor) -> Loop:
    return torch_loop(by_layer(model, mesh), tokens)


def ftrain_on_fsdp2(mesh: DeviceMesh, model: Transformer, tokens: torch.Tensor) -> Loop:
    return ftrain_loop(None, by_layer(model, mesh), tokens, None)


def ftrain_loop(mesh: DeviceMesh | None, model: Transformer, tokens: torch.Tensor, shard: Any) -> Loop:
    step = make_train_step(next_token_loss, optim.adamw(1e-4), mesh=mesh, shard=shard, donate=True)
    state = step.init(model)
    ftrain.release(state)

    def run() -> None:
        nonlocal state
        state, _ = step(state, tokens)

    return run, lambda: state.opt_state


LOOPS: dict[str, Callable[..., Loop]] = {
    "DDP": ddp,
    "ftrain, shard=None": partial(ftrain_loop, shard=None),
    'ftrain, shard="optimizer"': partial(ftrain_loop, shard="optimizer"),
    "FSDP2": fsdp2,
    "ftrain on fully_shard": ftrain_on_fsdp2,
    'ftrain, shard="params"': partial(ftrain_loop, shard="params"),
}


def build(name: str, mesh: DeviceMesh) -> Loop:
    torch.manual_seed(0)
    model = Transformer(WIDTH)
    torch.manual_seed(dist.get_rank())
    return LOOPS[name](mesh, model, torch.randint(1024, (SEQUENCES, 129)))


def held(value: Any) -> int:
    return sum((leaf.to_local() if isinstance(leaf, DTensor) else leaf).nbytes for leaf in tree.leaves(value))


def peak_memory(name: str, mesh: DeviceMesh) -> float:
    """Over four steps, above what the process held before. A run thrown away has loaded the libraries and compiled."""
    build(name, mesh)[0]()
    gc.collect()
    before = resident()
    run, _ = build(name, mesh)
    gc.collect()
    reset_peak()
    for _ in range(4):
        run()
    return resident("VmHWM") - before


def on_a_rank(task: str) -> None:
    """The first rank prints a line of numbers, each the largest on any rank."""
    mesh = init_device_mesh("cpu", (2,))
    if task == "times":
        loops = {name: build(name, mesh) for name in LOOPS}
        times = race({name: run for name, (run, _) in loops.items()}, rounds=5, calls=2)
        numbers = [*times.values(), *(held(state()) for _, state in loops.values())]
    else:
        numbers = [peak_memory(task, mesh)]
    dist.all_reduce(largest := torch.tensor(numbers, dtype=torch.float64), dist.ReduceOp.MAX)
    if not dist.get_rank():
        print(*largest.tolist())
    dist.barrier()
    dist.destroy_process_group()


def on_two_ranks(task: str, module: str = "benchmarks.ranks", **environment: str) -> list[float]:
    launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, "-m", *launcher, "-m", module, task]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True)
    return list(map(float, output.stdout.splitlines()[-1].split()))


def main() -> None:
    show_machine()
    numbers = on_two_ranks("times")
    times, states = dict(zip(LOOPS, numbers)), dict(zip(LOOPS, numbers[len(LOOPS) :]))
    peaks = {name: on_two_ranks(name, MALLOC_MMAP_THRESHOLD_="65536")[0] for name in LOOPS}
    rows = [
        (
            name,
            f"{1e3 * times[name]:.0f}",
            *(f"{times[name] / times[peer]:.2f}x" for peer in ("DDP", "FSDP2")),
            f"{states[name] / states['DDP']:.2f}x",
            f"{peaks[name]:.0f}",
            f"{peaks[name] / peaks['FSDP2']:.2f}x",
        )
        for name in LOOPS
    ]
    values = sum(weight.numel() for weight in Transformer(WIDTH).parameters())
    header = "step", "ms", "of DDP's time", "of FSDP2's", "optimizer state", "peak MB", "of FSDP2's peak"
    show(
        f"Two ranks of one thread, each with {SEQUENCES} sequences of 128 tokens; {values / 1e6:.1f}M values",
        header,
        rows,
    )


if __name__ == "__main__":
    on_a_rank(sys.argv[1]) if len(sys.argv) > 1 else main()
