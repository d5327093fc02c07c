"""Trains a GAN in fp16 on a ring of Gaussians, where mode collapse can be counted.

    python examples/gan.py

One step runs three losses, each with its own loss scale. The generator's forward pass runs once for all of them
(`shared=`), the R1 penalty runs on every fourth step and in float32 (`ftrain.Loss`), and the samples come from a moving
average of the generator's weights (`optim.ema`). Nothing is detached or frozen: each loss is differentiated only for
the network that it trains.

It ends by checking that the averaged generator puts its samples on the modes, covers every mode, and has not shrunk the
modes to points.
"""

import argparse
import sys

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

import ftrain
from ftrain import make_train_step, optim, schedules

LATENT, RADIUS, SIGMA = 8, 2.0, 0.15
R1_WEIGHT, R1_EVERY = 0.1, 4


def mlp(inputs: int, outputs: int, width: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, width),
        nn.LeakyReLU(0.2),
        nn.Linear(width, width),
        nn.LeakyReLU(0.2),
        nn.Linear(width, outputs),
    )


def generate(nets: nn.ModuleDict, real: Tensor) -> Tensor:
    """The shared pass. Each loss gets its result, before the step's own arguments."""
    return nets["gen"](torch.randn(len(real), LATENT, device=real.device))


def disc_loss(nets: nn.ModuleDict, fake: Tensor, real: Tensor) -> Tensor:
    return (softplus(nets["disc"](fake).float()) + softplus(-nets["disc"](real).float())).mean()


def r1_penalty(nets: nn.ModuleDict, fake: Tensor, real: Tensor) -> Tensor:
    (slope,) = torch.autograd.grad(nets["disc"](real.requires_grad_()).sum(), real, create_graph=True)
    return R1_EVERY * R1_WEIGHT / 2 * slope.square().sum(1).mean()  # heavier, for the steps that it sits out


def gen_loss(nets: nn.ModuleDict, fake: Tensor, real: Tensor) -> Tensor:
    return softplus(-nets["disc"](fake).float()).mean()


def draw(centres: Tensor, count: int) -> Tensor:
    chosen = centres[torch.randint(len(centres), (count,), device=centres.device)]
    return chosen + SIGMA * torch.randn_like(chosen)


def quality(samples: Tensor, centres: Tensor) -> tuple[float, int, float]:
    """The share of samples within 3 sigma of a centre, the modes with half their due or more, and their mean width."""
    distance, nearest = torch.cdist(samples.float(), centres).min(1)
    close = distance < 3 * SIGMA
    modes = [samples[close & (nearest == k)].float() for k in range(len(centres))]
    widths = [mode.var(0).mean().sqrt().item() for mode in modes if len(mode) >= len(samples) / len(centres) / 2]
    return close.float().mean().item(), len(widths), sum(widths) / max(1, len(widths)) / SIGMA


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--modes", type=int, default=8, help="Gaussians on the ring")
    add("--steps", type=int, default=3000)
    add("--batch-size", type=int, default=256)
    add("--width", type=int, default=128)
    add("--lr", type=float, default=3e-3)
    add("--seed", type=int, default=0)
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)

    torch.manual_seed(args.seed)
    angles = torch.arange(args.modes, device=args.device) * 2 * torch.pi / args.modes
    centres = RADIUS * torch.stack([angles.cos(), angles.sin()], 1)
    nets = nn.ModuleDict({"gen": mlp(LATENT, 2, args.width), "disc": mlp(2, 1, args.width)}).to(args.device)

    adam = optim.adam(schedules.linear(args.lr, args.lr / 10, args.steps), betas=(0.5, 0.99))
    decay = schedules.linear(0.9, 0.99, 1000)  # a short memory at first, to forget the random weights
    spec = optim.partition({"disc": ("disc.*", adam), "gen": ("gen.*", optim.ema(adam, decay))})
    losses = {
        "disc": disc_loss,
        "r1": ftrain.Loss(r1_penalty, "disc", every=R1_EVERY, precision="fp32"),
        "gen": gen_loss,
    }
    step = make_train_step(losses, spec, "fp16", shared=generate)
    state = step.init(nets)

    held_out = draw(centres, 10_000)

    def measure(averaged: bool) -> tuple[float, int, float]:
        return quality(step.apply(state, generate, held_out, averaged=averaged), centres)

    def row(on_a_mode: float, covered: int, width: float) -> str:
        return f"{on_a_mode:10.1%} {covered:6} {width:6.2f}"

    print(f"{'':25}{'the last weights':>24}  {'their average':>24}")
    print(" step  disc loss  skipped on a mode  modes  width   on a mode  modes  width")
    skipped = 0
    for number in range(1, args.steps + 1):
        state, info = step(state, draw(centres, args.batch_size))
        skipped += sum(own.found_inf for own in info.values())  # a tensor, so that the host doesn't wait for a GPU
        if number % max(1, args.steps // 8) == 0:
            progress = f"{number:5} {info['disc'].loss:10.3f} {skipped:8}"
            print(f"{progress}{row(*measure(averaged=False))}  {row(*measure(averaged=True))}", flush=True)
    print(f"{'real samples':>49}  {row(*quality(held_out, centres))}\n")

    on_a_mode, covered, width = measure(averaged=True)
    if covered < args.modes:
        sys.exit(f"The averaged generator covers only {covered} of the {args.modes} modes.")
    if on_a_mode < 0.7:
        sys.exit(f"Only {on_a_mode:.1%} of the averaged generator's samples are on a mode, short of 70%.")
    if width < 0.4:
        sys.exit(f"The averaged generator's modes have shrunk to {width:.2f} of their true width.")
    print(f"The averaged generator covers all {covered} modes, and {on_a_mode:.1%} of its samples are on one.")


if __name__ == "__main__":
    main()
