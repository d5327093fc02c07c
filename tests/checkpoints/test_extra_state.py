"""What modules keep beside their weights, and format 2, which holds that and the mutable attributes.

Every release opens `format-2.safetensors`, which was saved from `Quantized(0.5)` after two steps: never write it again.
"""

from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from torch import nn

import ftrain
from ftrain import make_train_step, optim

FILE = Path(__file__).with_name("format-2.safetensors")


class Quantized(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.codes = nn.Parameter(torch.tensor([1, 3], dtype=torch.int8), requires_grad=False)
        self.gain, self.scale, self.history = nn.Parameter(torch.ones(())), torch.tensor(scale), (0, None)

    def forward(self):
        out = self.gain * (self.codes * self.scale).sum()
        self.history = self.history[0] + 1, out.detach()
        return out

    def get_extra_state(self):
        return {"scale": self.scale, "calls": self.history[0]}

    def set_extra_state(self, extra):
        self.scale = extra["scale"]


STEP = make_train_step(lambda model: model(), optim.sgd(0.25), mutable="history")


def test_format_2_opens_and_the_run_goes_on():
    state = ftrain.load(FILE, like=STEP.init(Quantized(0.5)))
    assert (state.buffers["history"], state.params["gain"], state.step) == ((2, 1.0), 0.0, 2)
    assert STEP(state)[0].params["gain"] == -0.5


@pytest.mark.parametrize("only_weights", [False, "codes"])
def test_codes_are_not_loaded_beside_other_scales(only_weights, tmp_path):
    ftrain.save(tmp_path / "run", STEP.init(Quantized(0.5)))
    model = Quantized(2.0)
    with pytest.raises(ValueError, match=r"'_extra_state'.*error.extra_state") as caught:
        ftrain.load(tmp_path / "run", like=STEP.init(model), only_weights=only_weights)
    model.load_state_dict(caught.value.extra_state, strict=False)
    assert STEP(ftrain.load(tmp_path / "run", like=STEP.init(model), only_weights=only_weights))[1].loss == 2


@pytest.mark.parametrize("bits", [4, 8])
def test_nor_are_those_of_bitsandbytes(bits, tmp_path):
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    def state_of(seed):
        torch.manual_seed(seed)
        layer = Linear4bit(64, 4, quant_type="nf4") if bits == 4 else Linear8bitLt(64, 4, has_fp16_weights=False)
        return step.init(nn.Sequential(nn.Linear(2, 64), layer.requires_grad_(False).to("cpu")))

    step = make_train_step(lambda model: model(torch.ones(2, 2)).square().mean(), optim.sgd(0.1))
    ftrain.save(tmp_path / "run", state := step(state_of(0))[0])
    assert step(ftrain.load(tmp_path / "run", like=state_of(0)))[1].loss == step(state)[1].loss
    with pytest.raises(ValueError, match=r"absmax|SCB"):
        ftrain.load(tmp_path / "run", like=state_of(1))


def test_a_state_without_either_is_still_format_1(tmp_path):
    ftrain.save(tmp_path / "run", make_train_step(torch.sum, optim.sgd()).init(nn.BatchNorm1d(2)))
    for path, version in ((tmp_path / "run", "1"), (FILE, "2")):
        with safe_open(path, "pt") as file:
            assert file.metadata()["ftrain.format"] == version
