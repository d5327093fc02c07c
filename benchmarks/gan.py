"""A GAN whose losses share one generator pass, with R1 every 16 steps, beside a plain loop.

A call runs 16 steps, so that each has one penalty in it.
"""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

import ftrain
from ftrain import optim

from .host_cost import compare
from .loops import Runner, ftrain_loop
from .measure import show_machine

EVERY, NOISE, ADAM = 16, 64, {"lr": 2e-4, "betas": (0.5, 0.999)}


def dcgan(width: int = 32) -> nn.ModuleDict:
    """For images of 32 by 32."""

    def up(a: int, b: int, *shape: int) -> list[nn.Module]:
        return [nn.ConvTranspose2d(a, b, 4, *shape, bias=False), nn.BatchNorm2d(b), nn.ReLU()]

    def down(a: int, b: int) -> list[nn.Module]:
        return [nn.Conv2d(a, b, 4, 2, 1), nn.LeakyReLU(0.2)]

    gen = [nn.Unflatten(1, (NOISE, 1, 1)), *up(NOISE, 4 * width), *up(4 * width, 2 * width, 2, 1)]
    gen += [*up(2 * width, width, 2, 1), nn.ConvTranspose2d(width, 3, 4, 2, 1), nn.Tanh()]
    disc = [*down(3, width), *down(width, 2 * width), *down(2 * width, 4 * width), nn.Conv2d(4 * width, 1, 4)]
    return nn.ModuleDict({"gen": nn.Sequential(*gen), "disc": nn.Sequential(*disc)})


def mlp_gan(width: int = 128) -> nn.ModuleDict:
    gen = [nn.Linear(NOISE, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 64), nn.Tanh()]
    disc = [nn.Linear(64, width), nn.LeakyReLU(0.2), nn.Linear(width, 1)]
    return nn.ModuleDict({"gen": nn.Sequential(*gen), "disc": nn.Sequential(*disc)})


def generate(nets: nn.ModuleDict, real: Tensor) -> Tensor:
    return nets["gen"](torch.randn(len(real), NOISE))


def disc_loss(nets: nn.ModuleDict, fake: Tensor, real: Tensor) -> Tensor:
    return (softplus(nets["disc"](fake)) + softplus(-nets["disc"](real))).mean()


def r1_penalty(nets: nn.ModuleDict, fake: Tensor, real: Tensor) -> Tensor:
    real = real.detach().requires_grad_()
    (slope,) = torch.autograd.grad(nets["disc"](real).sum(), real, create_graph=True)
    return slope.square().flatten(1).sum(1).mean()


def gen_loss(nets: nn.ModuleDict, fake: Tensor, real: Tensor) -> Tensor:
    return softplus(-nets["disc"](fake)).mean()


def plain_loop(nets: nn.ModuleDict, real: Tensor) -> Runner:
    params = {name: list(net.parameters()) for name, net in nets.items()}
    optimizers = {name: torch.optim.Adam(params[name], **ADAM, fused=True) for name in nets}

    def descend(name: str, loss: Tensor) -> None:
        loss.backward(inputs=params[name])
        optimizers[name].step()
        optimizers[name].zero_grad()

    def run() -> None:
        for i in range(EVERY):
            fake = generate(nets, real)
            descend("disc", disc_loss(nets, fake.detach(), real))
            if i == 0:
                descend("disc", r1_penalty(nets, fake, real))
            descend("gen", gen_loss(nets, fake, real))

    return run


def with_ftrain(nets: nn.ModuleDict, real: Tensor, **options: object) -> Runner:
    losses = {"disc": disc_loss, "r1": ftrain.Loss(r1_penalty, "disc", every=EVERY), "gen": gen_loss}
    spec = optim.partition({name: (f"{name}.*", optim.adam(**ADAM)) for name in nets})
    step = ftrain_loop(losses, spec, nets, real, shared=generate, **options)
    return lambda: [step() for _ in range(EVERY)]


def table(title: str, make: Callable[[], nn.ModuleDict], real: Tensor, **variants: dict[str, bool]) -> None:
    nets = make()
    runners = {"torch, fused Adam": plain_loop(copy.deepcopy(nets), real)}
    runners |= {
        f"ftrain, {name}": with_ftrain(copy.deepcopy(nets), real, **options) for name, options in variants.items()
    }
    compare(f"{title}, {EVERY} steps", runners, calls=1, rounds=11)


if __name__ == "__main__":
    show_machine()
    table("A DCGAN of width 32, batch 64", dcgan, torch.randn(64, 3, 32, 32), default={}, donated={"donate": True})
    table(
        "A GAN of two small MLPs, batch 64",
        mlp_gan,
        torch.randn(64, 64),
        default={},
        compiled={"jit": True, "donate": True},
    )
