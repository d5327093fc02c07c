"""A GPU's backward pass has a thread of its own, which has torch's modes and none of Python's thread-local state."""

import contextvars
import sys
import threading
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ftrain
from ftrain import make_train_step, optim

pytestmark = pytest.mark.usefixtures("_uncompiled", "_device_thread")


@pytest.fixture
def _device_thread(device, monkeypatch):
    """On the CPU, a backward pass that may leave the caller's thread loses that state too."""
    real = torch.autograd.graph._engine_run_backward

    def run(*args, **kwargs):
        if not torch.autograd.is_multithreading_enabled():
            return real(*args, **kwargs)
        profile = sys.getprofile()
        sys.setprofile(None)
        try:
            return contextvars.Context().run(real, *args, **kwargs)
        finally:
            sys.setprofile(profile)

    for module in (torch.autograd, torch.autograd.graph) if device.type == "cpu" else ():
        monkeypatch.setattr(module, "_engine_run_backward", run)


@pytest.mark.parametrize("autodiff", ["auto", "autograd"])
def test_a_value_that_only_a_hook_reads_does_not_go_stale(autodiff, device):
    reversal = types.SimpleNamespace(alpha=0.0)

    def reverse(grad):
        return -reversal.alpha * grad

    def loss(w):
        (y := w * 1).register_hook(reverse)
        return y

    step = make_train_step(loss, optim.sgd(1.0), jit=True, autodiff=autodiff)
    first = step.init(torch.zeros((), device=device))
    for reversal.alpha in (0.0, 0.5):
        assert step(first)[0].params == reversal.alpha


def test_a_checkpointed_gate_and_norm_trace_in_half_precision(device):
    def loss(m, x):
        return checkpoint(lambda x: m[2](m[0](x) * m[1](x)), x, use_reentrant=False)[:, 0].float().sum()

    model = nn.ModuleList([nn.Linear(4, 8), nn.Linear(4, 8), nn.LayerNorm(8)]).to(device)
    x = torch.randn(3, 4, device=device)
    steps = [make_train_step(loss, optim.sgd(0.1), "bf16", jit=jit) for jit in (True, False)]
    assert_close(*(step(step.init(model), x)[0].params for step in steps), rtol=0.02, atol=0.01)


def test_a_checkpointed_inner_step_is_differentiated(device):
    inner = make_train_step(lambda w: (w**2).sum(), optim.sgd(0.25))
    adapt = lambda w: inner(inner.init(w))[0].params  # halves w
    loss = lambda w: checkpoint(adapt, w * 1, use_reentrant=True).sum()
    outer = make_train_step(loss, optim.sgd(1.0), autodiff="autograd")
    assert outer(outer.init(torch.ones(2, device=device)))[0].params.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("call", ["step", "grad", "diagnose"])
def test_the_backward_pass_stays_on_the_callers_thread(call, device):
    seen = set()

    def loss(model, x):
        y = model(x)
        y.register_hook(lambda _: seen.add((threading.get_ident(), torch.autograd.is_multithreading_enabled())))
        return y.sum()

    step = make_train_step(loss, optim.sgd(0.1))
    run = {"step": step, "grad": step.grad, "diagnose": lambda *args: ftrain.diagnose(step, *args)}[call]
    run(step.init(nn.Linear(2, 2).to(device)), torch.ones(2, device=device))
    assert seen == {(threading.get_ident(), False)}
    assert torch.autograd.is_multithreading_enabled()
