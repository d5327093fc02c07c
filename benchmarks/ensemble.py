"""A sweep of 64 small MLPs under vmap, beside a loop over 64 torch models with fused AdamW."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ftrain
from ftrain import make_train_step, optim

from .measure import race, show, show_machine

BASELINE = "a loop of torch models, fused AdamW"
WIDTH, ROWS = 32, 32

Batch = tuple[Tensor, Tensor]


def loss(model: nn.Module, batch: Batch) -> Tensor:
    return F.mse_loss(model(batch[0]), batch[1])


def torch_loop(models: Sequence[nn.Module], rates: Tensor, batch: Batch) -> Callable[[], None]:
    optimizers = [torch.optim.AdamW(model.parameters(), lr, fused=True) for model, lr in zip(models, rates.tolist())]

    def run() -> None:
        for model, optimizer in zip(models, optimizers):
            loss(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()

    return run


def ftrain_vmap(models: Sequence[nn.Module], rates: Tensor, batch: Batch) -> Callable[[], None]:
    step = make_train_step(loss, optim.adamw())
    sweep = torch.func.vmap(lambda state, lr: step(state, batch, hyper={"lr": lr}))
    states = ftrain.stack(map(step.init, models))

    def run() -> None:
        nonlocal states
        states, _ = sweep(states, rates)

    return run


LOOPS = {BASELINE: torch_loop, "ftrain under vmap": ftrain_vmap}


def build(name: str, members: int) -> Callable[[], None]:
    torch.manual_seed(0)
    models = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1)) for _ in range(members)]
    return LOOPS[name](models, torch.logspace(-4, -2, members), (torch.randn(ROWS, WIDTH), torch.randn(ROWS, 1)))


def compare(members: int = 64, rounds: int = 10) -> None:
    times = race({name: build(name, members) for name in LOOPS}, rounds=rounds, calls=10)
    rows = [(name, f"{1e3 * time:.2f}", f"{times[BASELINE] / time:.2f}x") for name, time in times.items()]
    show(f"{members} MLPs, {WIDTH}-{WIDTH}-1, each with its own rate, batch {ROWS}", ("step", "ms", "speed"), rows)


if __name__ == "__main__":
    show_machine()
    compare()
