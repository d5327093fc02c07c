"""Whatever a loss reads from around it, a compiled step sees its changes."""

import functools
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

from ftrain import make_train_step, optim

pytestmark = pytest.mark.usefixtures("_uncompiled")

GAIN = 1.0


def helper():
    return GAIN


class Settings:
    shared = 1.0

    def __init__(self):
        self.gain, self.unread = 1.0, 0

    def loss(self, model):
        return model() * self.gain * self.shared


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.gain, self.config = nn.Parameter(torch.ones(())), 1.0, types.SimpleNamespace(gain=1.0)
        self.table = torch.ones(())

    def forward(self):
        return self.weight * self.gain * self.config.gain * self.table


def assert_sees(loss, change, traces, model=None):
    """`change` doubles the loss."""
    step = make_train_step(loss, optim.sgd(0.1), jit=True)
    state = step.init(model or Layer())
    assert [step(state)[1].loss for _ in range(2)] == [1, 1]
    change()
    assert [step(state)[1].loss for _ in range(2)] == [2, 2]
    assert traces is None or f"in {traces} trace" in repr(step)


def test_a_global_that_another_function_reads(monkeypatch):
    assert_sees(lambda m: m() * helper(), lambda: monkeypatch.setattr(sys.modules[__name__], "GAIN", 2.0), 2)


@pytest.mark.parametrize(("kind", "traces"), [(float, 2), (torch.tensor, 1)])
def test_a_closure(kind, traces):
    gain = kind(1.0)

    def change():
        nonlocal gain
        gain = kind(2.0)

    assert_sees(lambda m: m() * gain, change, traces)


@pytest.mark.parametrize("holder", [{0: 1.0}, [1.0], np.ones(1)], ids=["dict", "list", "array"])
def test_an_item(holder):
    assert_sees(functools.partial(lambda h, m: m() * float(h[0]), holder), lambda: holder.__setitem__(0, 2.0), 2)


def test_attributes_of_an_object_and_of_its_class(monkeypatch):
    settings = Settings()
    assert_sees(settings.loss, lambda: setattr(settings, "gain", 2.0), 2)
    assert_sees(Settings().loss, lambda: monkeypatch.setattr(Settings, "shared", 2.0), 2)


@pytest.mark.parametrize(
    ("change", "traces"),
    [
        (lambda m: setattr(m, "gain", 2.0), 2),
        (lambda m: setattr(m.config, "gain", 2.0), 2),
        (lambda m: m.register_forward_hook(lambda module, args, result: 2 * result), 2),
        (lambda m: m.table.mul_(2), 1),
        (lambda m: setattr(m, "table", torch.tensor(2.0)), 1),
    ],
    ids=["attribute", "config", "hook", "tensor edited", "tensor replaced"],
)
def test_the_model(change, traces):
    model = Layer()
    assert_sees(lambda m: m(), lambda: change(model), traces, model)


def test_a_dropout_rate_and_the_mode_of_a_module_outside_the_state():
    model = nn.ModuleList([Layer(), nn.Dropout(1.0)])
    assert_sees(lambda m: m[0]() + m[1](torch.ones(())), lambda: setattr(model[1], "p", 0.0), 2, model)
    teacher = nn.Dropout(1.0)
    assert_sees(lambda m: m() + teacher(torch.ones(())), teacher.eval, 2)


def test_a_cache_that_an_evaluation_left():
    model = Layer()

    def evaluate():
        with torch.inference_mode():
            model.table = torch.tensor(2.0)

    evaluate()
    assert_sees(lambda m: m() / 2, lambda: setattr(model, "table", torch.tensor(4.0)), 1, model)


def test_a_tensor_hyperparameter_and_a_schedules_closure():
    lr, rates = torch.tensor(1.0), [1.0]
    for rate, change in ((lr, lambda: lr.mul_(2)), (lambda count: rates[0], lambda: rates.insert(0, 2.0))):
        step = make_train_step(lambda w: w.sum(), optim.sgd(rate), jit=True)
        state = step.init(torch.zeros(()))
        assert step(state)[0].params == -1
        change()
        assert step(state)[0].params == -2


@pytest.mark.filterwarnings("ignore:'training' was changed")
def test_what_the_loss_does_not_read_may_change():
    settings, model = Settings(), Layer()
    step = make_train_step(settings.loss, optim.sgd(0.1), jit=True)
    state = step.init(model)
    for k in range(3):
        settings.unread, settings.gain = k, float("1")
        model.train(k == 1)
        state, _ = step(state)
    assert "in 1 trace" in repr(step)


def test_a_side_effect_is_warned_of_once():
    calls = []
    step = make_train_step(lambda m: calls.append(0) or m(), optim.sgd(0.1), jit=True)
    with pytest.warns(UserWarning, match="changes 'calls'.*only while it is traced"):
        state, _ = step(step.init(Layer()))
    calls.clear()
    step(state)
    assert not calls
