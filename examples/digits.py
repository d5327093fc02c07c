"""Trains a small BatchNorm network on handwritten digits in fp16, with two optimizers and the compiled update.

    python examples/digits.py

It ends by checking the accuracy on held-out digits.
"""

import argparse
import sys
import time

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import ftrain
from ftrain import make_train_step, optim, schedules

EPOCHS = 12
TARGET = 0.97


def digits() -> tuple[TensorDataset, TensorDataset]:
    """scikit-learn's 1,797 images of 8 by 8 pixels: three quarters to train on, and a quarter held out."""
    data = load_digits()
    images, labels = torch.from_numpy(data.images).float()[:, None] / 16, torch.from_numpy(data.target).long()
    train, held_out = train_test_split(range(len(labels)), test_size=0.25, stratify=data.target, random_state=0)
    return TensorDataset(images[train], labels[train]), TensorDataset(images[held_out], labels[held_out])


def network() -> nn.Module:
    def block(inputs: int, outputs: int, stride: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())

    return nn.Sequential(block(1, 16, 1), block(16, 32, 2), nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 4 * 4, 10))


def loss_fn(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)


def optimizer(steps: int) -> optim.Spec:
    """AdamW for kernels and matrices, SGD for biases and BatchNorm's parameters, and one clip over both."""
    parts = {
        "weights": (lambda path, leaf: leaf.ndim > 1, optim.adamw(schedules.one_cycle(0.01, steps), weight_decay=0.05)),
        "vectors": (..., optim.sgd(schedules.one_cycle(0.05, steps), momentum=0.9)),
    }
    return optim.chain(optim.clip_by_global_norm(1.0), optim.partition(parts))


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    return (model(images).argmax(1) == labels).float().mean().item()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)

    start = time.perf_counter()
    torch.manual_seed(args.seed)
    train, held_out = digits()
    loader, model = DataLoader(train, batch_size=64, shuffle=True, drop_last=True), network().to(args.device)
    exam = [tensor.to(args.device) for tensor in held_out.tensors]

    # The scale starts too high and grows often, so that a run this short shows it backing off and skipping steps.
    scale = ftrain.DynamicScale(init_scale=2.0**20, growth_interval=50)
    step = make_train_step(loss_fn, optimizer(args.epochs * len(loader)), "fp16", loss_scale=scale, jit="update")
    state = step.init(model)

    print(f"Training on {len(train)} digits in fp16, {len(held_out)} held out. The first step compiles the update.")
    print("epoch    loss  loss scale  skipped steps  held-out accuracy", flush=True)
    for epoch in range(1, args.epochs + 1):
        total_loss, skipped = 0.0, 0
        for images, labels in loader:
            state, info = step(state, images.to(args.device), labels.to(args.device))
            total_loss, skipped = total_loss + info.loss, skipped + info.found_inf
        score = step.apply(state, accuracy, *exam)  # the model with the state's weights, in eval mode
        row = f"{epoch:5} {total_loss / len(loader):7.3f} {state.loss_scale:11,.0f} {skipped:14} {score:18.1%}"
        print(row, flush=True)

    ftrain.write_back(state)  # from here on `model` is an ordinary trained module
    score = accuracy(model.eval(), *exam)
    print(f"\n{step}\n")
    print(f"Held-out accuracy {score:.1%} after {state.step} steps and {time.perf_counter() - start:.0f} s.")
    if score < TARGET:
        sys.exit(f"That is short of the target, {TARGET:.0%}.")


if __name__ == "__main__":
    main()
