"""A run in ftrain's trainers beside the same run in the stock ones, in float32 with a clip and AdamW."""

import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial

import lightning as L
import torch
import transformers
from torch import Tensor, nn

from ftrain import huggingface, make_train_step, optim
from ftrain.lightning import StepModule

from .measure import show, show_machine

SIZES = {"12 layers of width 16, 8 tokens": (12, 16, 8, 60), "4 layers of width 256, 512 tokens": (4, 256, 512, 20)}
"""Layers, width, tokens in a batch, and steps in a run."""


def loss_fn(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(tokens, labels=tokens).loss


class Stock(L.LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, tokens: Tensor) -> Tensor:
        return loss_fn(self.model, tokens)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)

    def configure_gradient_clipping(self, *args: object, **kwargs: object) -> None:
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)


class Ours(StepModule):
    def __init__(self, model: nn.Module, syncs: bool) -> None:
        spec = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(1e-4))
        super().__init__(model, make_train_step(loss_fn, spec, donate=True))
        self.sync_every_step = syncs

    def training_step(self, tokens: Tensor) -> None:
        self.advance(tokens)


class EveryStep(transformers.TrainerCallback):
    def on_step_end(self, *args: object, **kwargs: object) -> None:
        pass


def in_lightning(make: Callable[[nn.Module], L.LightningModule], model: nn.Module, batches: Tensor) -> None:
    L.Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(make(model), batches)


def in_transformers(kind: type, model: nn.Module, batches: Tensor, has_callback: bool = False) -> None:
    rows = [{"input_ids": row, "labels": row} for row in batches.flatten(0, 1)]
    with tempfile.TemporaryDirectory() as folder:
        options = {"per_device_train_batch_size": batches.shape[1], "save_strategy": "no", "disable_tqdm": True}
        args = transformers.TrainingArguments(folder, num_train_epochs=1, use_cpu=True, **options)
        trainer = kind(model, args, train_dataset=rows, callbacks=[EveryStep] * has_callback)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


RUNS = {
    ("Lightning", "stock"): partial(in_lightning, Stock),
    ("Lightning", "StepModule"): partial(in_lightning, partial(Ours, syncs=True)),
    ("Lightning", "sync_every_step=False"): partial(in_lightning, partial(Ours, syncs=False)),
    ("transformers", "stock"): partial(in_transformers, transformers.Trainer),
    ("transformers", "ftrain's Trainer"): partial(in_transformers, huggingface.Trainer),
    ("transformers", "with an on_step_end callback"): partial(in_transformers, huggingface.Trainer, has_callback=True),
}


def compare(title: str, layers: int, width: int, tokens: int, steps: int) -> None:
    config = transformers.GPT2Config(vocab_size=512, n_positions=128, n_embd=width, n_layer=layers, n_head=4)
    batches = torch.randint(512, (steps, max(1, tokens // 128), min(tokens, 128)))
    times: dict[tuple[str, str], list[float]] = {name: [] for name in RUNS}
    for _ in range(4):
        for name, run in RUNS.items():
            model, start = transformers.GPT2LMHeadModel(config), time.perf_counter()
            run(model, batches)
            times[name].append((time.perf_counter() - start) / steps)
    ms = {name: 1e3 * statistics.median(own[1:]) for name, own in times.items()}  # the first run compiles
    rows = [(*name, f"{own:.1f}", f"{ms[name[0], 'stock'] / own:.2f}x") for name, own in ms.items()]
    show(f"GPT-2 with {title}, {steps} steps with their set-up", ("loop", "trainer", "ms a step", "speed"), rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    show_machine()
    for title, size in SIZES.items():
        compare(title, *size)
