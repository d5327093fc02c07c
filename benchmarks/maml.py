"""One second-order MAML step on sinusoids, with SGD inside and Adam outside, beside TorchOpt's two forms."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

import ftrain
from ftrain import make_train_step, optim

from .measure import race, show, show_machine

INNER_LR, OUTER_LR, SHOTS = 0.01, 1e-3, 10

Batch = tuple[Tensor, Tensor]
Runner = Callable[[], Tensor]
"""It takes an outer step, and gives the loss."""


def loss(model: Callable[[Tensor], Tensor], batch: Batch) -> Tensor:
    return F.mse_loss(model(batch[0]), batch[1])


def ftrain_maml(model: nn.Module, support: Batch, query: Batch, **options: Any) -> Runner:
    inner = make_train_step(loss, optim.sgd(INNER_LR))

    def meta_loss(model: nn.Module, support: Batch, query: Batch) -> Tensor:
        start = inner.init(model)

        def adapted(support: Batch, query: Batch) -> Tensor:
            with ftrain.bind(inner(start, support)[0]) as learner:
                return loss(learner, query)

        return vmap(adapted)(support, query).mean()

    outer = make_train_step(meta_loss, optim.adam(OUTER_LR), **options)
    state = outer.init(model)

    def run() -> Tensor:
        nonlocal state
        state, info = outer(state, support, query)
        return info.loss

    return run


def torchopt_vmap(model: nn.Module, support: Batch, query: Batch) -> Runner:
    import torchopt

    inner, params = torchopt.sgd(INNER_LR), dict(model.named_parameters())

    def loss_at(params: dict[str, Tensor], batch: Batch) -> Tensor:
        return loss(partial(functional_call, model, params), batch)

    def adapted(support: Batch, query: Batch) -> Tensor:
        updates, _ = inner.update(grad(loss_at)(params, support), inner.init(params), inplace=False)
        return loss_at(torchopt.apply_updates(params, updates, inplace=False), query)

    return with_fused_adam(model, lambda: vmap(adapted)(support, query).mean())


def torchopt_loop(model: nn.Module, support: Batch, query: Batch) -> Runner:
    import torchopt

    def adapted(k: int) -> Tensor:
        start = torchopt.extract_state_dict(model)
        torchopt.MetaSGD(model, INNER_LR).step(loss(model, (support[0][k], support[1][k])))
        after = loss(model, (query[0][k], query[1][k]))
        torchopt.recover_state_dict(model, start)
        return after

    return with_fused_adam(model, lambda: torch.stack([adapted(k) for k in range(len(query[0]))]).mean())


def with_fused_adam(model: nn.Module, meta_loss: Callable[[], Tensor]) -> Runner:
    optimizer = torch.optim.Adam(model.parameters(), OUTER_LR, fused=True)

    def run() -> Tensor:
        (value := meta_loss()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return value.detach()

    return run


PEERS = {"TorchOpt, functional, under vmap": torchopt_vmap, "TorchOpt, MetaSGD in a loop": torchopt_loop}
STEPS: dict[str, Callable[..., Runner]] = {
    **PEERS,
    "ftrain, default": ftrain_maml,
    "ftrain, jit=True": partial(ftrain_maml, jit=True),
}


def build(name: str, tasks: int) -> Runner:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 1))
    amplitude, phase = 0.1 + 4.9 * torch.rand(tasks, 1, 1), torch.pi * torch.rand(tasks, 1, 1)
    support, query = ((x, amplitude * (x + phase).sin()) for x in 10 * torch.rand(2, tasks, SHOTS, 1) - 5)
    return STEPS[name](model, support, query)


def compare(tasks: int = 25, rounds: int = 10) -> None:
    runners = {name: build(name, tasks) for name in STEPS}
    losses = torch.tensor([[run() for _ in range(3)] for run in runners.values()])
    torch.testing.assert_close(losses, losses[0].expand_as(losses), rtol=1e-4, atol=0)  # they do the same work
    times = race(runners, rounds=rounds, calls=10)
    best = min(times[name] for name in PEERS)
    rows = [(name, f"{1e3 * time:.2f}", f"{best / time:.2f}x") for name, time in times.items()]
    show(f"{tasks} tasks of {SHOTS} points, an MLP of 1-40-40-1", ("step", "ms", "speed against TorchOpt"), rows)


if __name__ == "__main__":
    show_machine()
    compare()
