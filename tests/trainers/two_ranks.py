"""Run by torchrun on two ranks, with a folder as its argument. A failed check is a non-zero exit."""

import copy
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from ftrain import make_train_step, optim

from ..cases import squared
from . import test_huggingface as hf
from .test_lightning import IGNORED, Plain, trainer, values


def lightning(folder, shard):
    """Against torch's AdamW on both ranks' batches together, and resumed."""
    torch.manual_seed(0)
    model, batches = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(4, 2, 8, 4)

    def fit(epochs, **options):
        step = make_train_step(squared, optim.adamw(0.01, eps=1e-3), "fp16", loss_scale=64.0)
        module = Plain(copy.deepcopy(model), step, shard=shard)
        fitted = trainer(folder, max_epochs=epochs, devices=2, strategy="ddp")
        fitted.fit(module, batches[:, fitted.global_rank], **options)
        return fitted, values(module.nets)

    fit(1)[0].save_checkpoint(folder / "first.ckpt")
    whole = fit(2)[1]
    assert_close(fit(2, ckpt_path=folder / "first.ckpt")[1], whole, rtol=0, atol=0)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    for x in batches.repeat(2, 1, 1, 1):
        optimizer.zero_grad()
        squared(model, x).backward()
        optimizer.step()
    assert_close(whole, values(model), rtol=0, atol=1e-3)


def hugging_face(folder, shard):
    """Against the stock Trainer on DDP, and resumed."""
    options = {"gradient_accumulation_steps": 2, "ddp_backend": "gloo", "ddp_find_unused_parameters": False}
    stock = hf.trained(hf.Stock, folder, **options)
    options["given"] = {"step_options": {"shard": shard}}
    ours = hf.trained(hf.Ours, folder, save_strategy="steps", save_steps=2, **options)
    assert ours.args.world_size == 2
    hf.assert_alike(ours, stock)
    dist.barrier()
    resumed = hf.trained(hf.Ours, folder, hf.llama(1), resume=str(folder / "checkpoint-2"), **options)
    assert_close(hf.weights(resumed.model), hf.weights(ours.model), rtol=0, atol=0)


if __name__ == "__main__":
    warnings.filterwarnings("error", category=UserWarning, module="ftrain|tests|__main__")
    for ignored in IGNORED:
        warnings.filterwarnings(*ignored.split(":"))
    for check in (lightning, hugging_face):
        for shard in (None, "optimizer"):
            check(Path(sys.argv[1], f"{check.__name__}-{shard}"), shard)
    dist.barrier()
    print("all checks passed")
    dist.destroy_process_group()
