"""Forward and backward of a 512-1024-512 MLP in half precision on a CPU, beside stock autocast and float32.

No update is timed: the emulation's gain has nothing to do with the fused update's.
"""

import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ftrain import Policy, make_train_step, optim

from .measure import race, show, show_machine

SCALE = 1024.0


def loss_fn(model: nn.Module, x: Tensor) -> Tensor:
    return model(x).float().square().mean()


def in_torch(model: nn.Module, x: Tensor, dtype: torch.dtype | None) -> Callable[[], list[Tensor]]:
    def run() -> list[Tensor]:
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = loss_fn(model, x)
        return [grad.div_(SCALE) for grad in torch.autograd.grad(loss * SCALE, list(model.parameters()))]

    return run


def in_ftrain(model: nn.Module, x: Tensor, policy: Policy) -> Callable[[], list[Tensor]]:
    step = make_train_step(loss_fn, optim.sgd(), policy, loss_scale=SCALE)
    state = step.init(model)
    return lambda: list(step.grad(state, x).values())


def compare(dtype: torch.dtype, rows: int) -> None:
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(512, 1024), nn.GELU(), nn.Linear(1024, 512)), torch.randn(rows, 512)
    runners = {
        "torch.autocast": in_torch(model, x, dtype),
        "ftrain, emulate=False": in_ftrain(model, x, Policy(dtype, emulate=False)),
        "ftrain, emulate=True": in_ftrain(model, x, Policy(dtype, emulate=True)),
        "torch, float32": in_torch(model, x, None),
    }
    times = race(runners, rounds=3, calls=2)
    grads = {name: nn.utils.parameters_to_vector(run()) for name, run in runners.items()}
    stock, stock_time = grads["torch.autocast"], times["torch.autocast"]
    table = [
        (name, f"{1e3 * time:.1f}", f"{stock_time / time:.1f}x", f"{(grads[name] - stock).norm() / stock.norm():.1e}")
        for name, time in times.items()
    ]
    show(f"{dtype}, {rows} rows", ("gradients by", "ms", "speed", "relative distance from autocast's"), table)


if __name__ == "__main__":
    show_machine()
    for dtype in (torch.float16, torch.bfloat16):
        compare(dtype, int(sys.argv[1]) if len(sys.argv) > 1 else 256)
