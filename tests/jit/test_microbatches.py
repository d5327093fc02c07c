"""Under `jit=True` a microbatch is compiled once, however many there are."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ftrain import Microbatches, make_train_step, optim

from ..cases import batchnorm_net, squared
from .scenes import assert_matches_eager, plain

pytestmark = pytest.mark.usefixtures("_uncompiled")


@pytest.fixture(autouse=True)
def _update_uncompiled(monkeypatch):
    monkeypatch.setattr("ftrain._update.packed.compiled", lambda kernel, like: kernel)


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("spec", [optim.adamw(0.05, eps=1e-3), optim.sam(optim.sgd(0.1), 0.1)], ids=["adamw", "sam"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 3e-3)])
def test_one_trace_serves_any_number_of_them(precision, tolerance, spec, donate):
    batches = [Microbatches.split(torch.randn(4 * count, 4), count) for count in (1, 2, 5)]
    scale = {"loss_scale": 64.0} if precision == "fp16" else {}
    step = assert_matches_eager(
        squared, spec, batchnorm_net(), plain(*batches), precision, tolerance, donate=donate, **scale
    )
    assert "in 1 trace" in repr(step)


def test_the_loss_is_called_for_one_of_them_alone(capsys):
    step = make_train_step(lambda w, x: print("call") or (w * x).sum(), optim.sgd(1.0), jit=True)
    state, _ = step(step.init(torch.zeros(())), Microbatches(x for x in torch.arange(16.0)))
    assert (state.params, capsys.readouterr().out.count("call")) == (-7.5, 2)  # the warm-up run and the trace


def test_they_draw_in_a_row_as_one_batch_does():
    draw = lambda w, count: (w["a"] + w["b"], [torch.rand(()) for _ in range(count)])
    spec = optim.partition({"a": ("a", optim.sam(optim.sgd(0.1), 0.1)), "b": ("b", optim.sgd(0.1))})
    step = make_train_step({"a": draw, "b": draw}, spec, jit=True)
    state = step.init({"a": torch.ones(()), "b": torch.ones(())})
    whole, parts = step(state, 3)[1], step(state, Microbatches([1, 1, 1]))[1]
    for key in whole:
        assert whole[key].aux == [part[0] for part in parts[key].aux]
    assert whole["a"].aux != whole["b"].aux


def test_a_replaced_criterion_and_a_toggle_are_seen():
    gains, batch = {"a": 1.0}, Microbatches([torch.ones(2)] * 2)
    spec = optim.partition({name: (name, optim.sgd(1.0)) for name in ("weight", "bias")})
    step = make_train_step(lambda m, x: gains["a"] * m(x).sum(), spec, jit=True)
    state = step.init(nn.Linear(2, 1))
    for gains["a"], moves_bias in [(1.0, False), (2.0, False), (2.0, True)]:
        new, _ = step(state, batch, active={"weight": True, "bias": moves_bias})
        assert_close(new.params["weight"], state.params["weight"] - gains["a"])
        assert_close(new.params["bias"], state.params["bias"] - gains["a"] * moves_bias)
