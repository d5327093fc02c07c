"""Every release opens format 1. `format-1.safetensors` was saved by the first, after 3 steps: never write it again.

`format-1.json` has the weights that the run reached, uninterrupted, after 3 more.
"""

import json
import zlib
from pathlib import Path

import safetensors
import torch
from torch import nn
from torch.testing import assert_close

import ftrain
from ftrain import DynamicScale, make_train_step, optim, schedules

from .runs import started

FILE = Path(__file__).with_name("format-1.safetensors")
EXTRA = {"epoch": 1, "best": float("inf"), "seed": 2**100, "position": (3, b"\0"), "order": [2, 0, 1]}


def make_params():
    body = nn.Sequential(nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 3))
    body[3].weight = body[0].weight
    body[3].bias.requires_grad_(False)
    return {
        "body": body,
        "head": nn.Linear(3, 1),
        "gain": torch.ones(2, dtype=torch.complex128),
        "shift": torch.ones(2),
    }


def loss(params, k):
    x = torch.arange(18.0).view(6, 3).square().add(k).sin()
    output = params["head"](params["body"](x)) * params["gain"].abs().mean().float() + params["shift"].square().mean()
    return (output - x[:, :1]).square().mean()


def make_step():
    parts = {
        "body": ("body.*", optim.ema(optim.adamw(schedules.linear(0.1, 0.01, 8)), 0.5)),
        "head": ("head.*", optim.from_torch(torch.optim.Adam, lr=0.1)),
        "gain": ("gain", optim.sgd(0.05, momentum=0.9)),
        "shift": ("shift", optim.from_torch(torch.optim.LBFGS, lr=0.1, max_iter=1)),
    }
    losses = {("body", "head", "gain"): loss, "shift": loss}
    return make_train_step(losses, optim.partition(parts), loss_scale=DynamicScale(4.0, growth_interval=2))


def finished(step, state):
    """What `format-1.json` records."""
    for k in range(3, 6):
        state, _ = step(state, k)
    with ftrain.bind(state, averaged=True) as params:
        return {
            "body": {name: value.flatten().tolist() for name, value in params["body"].state_dict().items()},
            "head": state.params["head"]["weight"].flatten().tolist(),
            "gain": torch.view_as_real(state.params["gain"]).flatten().tolist(),
            "shift": state.params["shift"].tolist(),
            "counts": [int(state.step), *(scale.item() for scale in state.loss_scale.values())],
        }


def test_it_opens_and_resumes():
    step = make_step()
    state = ftrain.load(FILE, like=step.init(make_params()))
    assert_close(finished(step, state), json.loads(FILE.with_suffix(".json").read_text()), rtol=1e-4, atol=1e-4)
    assert ftrain.load_extra(FILE) == EXTRA


def test_a_new_file_is_as_the_manual_describes_it(path):
    ftrain.save(path, started()[1])
    with safetensors.safe_open(path, "pt") as new, safetensors.safe_open(FILE, "pt") as old:
        metadata = new.metadata()
        assert metadata["ftrain.format"] == "1"
        descriptions = [json.loads(file.metadata()["ftrain.description"]) for file in (new, old)]
        assert descriptions[0].keys() == descriptions[1].keys()
        text = metadata["ftrain.description"] + metadata["ftrain.tensors"]
        assert int(metadata["ftrain.crc32"], 16) == zlib.crc32(text.encode())
        tensors = json.loads(metadata["ftrain.tensors"])
        assert list(tensors) == new.offset_keys()
        for key, (_, _, crc32) in tensors.items():
            assert int(crc32, 16) == zlib.crc32(new.get_tensor(key).numpy().tobytes())
