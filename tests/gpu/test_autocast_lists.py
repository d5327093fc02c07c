"""What the CPU's autocast widens and CUDA's doesn't. On the CPU, a mode beneath the step's applies CUDA's rules."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy, binary_cross_entropy_with_logits
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from ftrain import make_train_step, optim, tree


class CudasLists(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if name == "binary_cross_entropy" and torch.is_autocast_enabled("cpu"):
            raise RuntimeError("torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.")
        is_half = any(getattr(leaf, "dtype", None) == torch.float16 for leaf in tree.leaves(args))
        if is_half and name == "convolve":
            raise RuntimeError("cuFFT only supports dimensions whose sizes are powers of two in half precision")
        assert not (is_half and (name.startswith("fft_") or name in ("polar", "trace")))
        return func(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def _cudas_lists(device):
    with CudasLists() if device.type == "cpu" else nullcontext():
        yield


def grads(loss, params, precision="fp16", **options):
    step = make_train_step(loss, optim.sgd(1.0), precision, loss_scale=64.0, **options)
    return step.grad(step.init(params))


@pytest.mark.parametrize(
    "function",
    [
        lambda w: torch.fft.rfft(w).abs().sum(),
        lambda w: torch.fft.irfft2(torch.fft.rfft2(w.T) * torch.fft.fftn(input=w)[:, :2]).sum(),
        lambda w: torch.polar(w.abs(), w).real.sum() + torch.polar(w, w).imag.sum(),
        lambda w: (w * 1).trace() + torch.trace(w) ** 2,
    ],
    ids=["rfft", "of a view", "polar", "trace"],
)
def test_a_half_weight_gives_what_its_master_would(function, device):
    w = torch.rand(3, 3, device=device) + 0.5
    assert_close(grads(function, w), torch.func.grad(function)(w), rtol=2e-3, atol=2e-3)


def convolve(x):
    """An extension's function, which fails as cuFFT does."""
    if torch.overrides.has_torch_function((x,)):
        return torch.overrides.handle_torch_function(convolve, (x,), x)
    return torch.fft.irfft(torch.fft.rfft(x), 3)


def test_cuffts_refusal_of_half_precision_is_answered_in_float32(device):
    w = torch.ones(3, 3, device=device)
    assert_close(grads(lambda w: convolve(w @ w).sum(), w), 6 * w)


@pytest.mark.parametrize("autodiff", ["func", "autograd"])
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_bceloss_has_a_gradient_where_a_half_sigmoid_rounds_to_one(precision, autodiff, device):
    model, x = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Sigmoid()).to(device), torch.tensor([[10.0], [-1.0]])
    x, labels = x.to(device), torch.tensor([0.0, 1.0], device=device)
    nn.init.ones_(model[0].weight)
    found = grads(lambda m: nn.BCELoss()(m(x).view(-1, 1).squeeze(1), labels), model, precision, autodiff=autodiff)
    binary_cross_entropy_with_logits(model[0](x)[:, 0], labels).backward()
    assert_close(found["0.weight"], model[0].weight.grad, rtol=1e-2, atol=0)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def hooked(logits):
    (p := logits.sigmoid()).register_hook(torch.neg)
    return p


def with_edited_logits(logits):
    p = logits.sigmoid()
    logits.mul_(3)
    return p


@pytest.mark.parametrize(
    "probabilities",
    [
        lambda z: z.sigmoid().T,
        lambda z: z.sigmoid()[0],
        lambda z: z.T.sigmoid()[None][0],
        lambda z: z.sigmoid() * 0.5,
        lambda z: Reverse.apply(z.sigmoid()),
        lambda z: checkpoint(torch.sigmoid, z, use_reentrant=True),
        lambda z: checkpoint(torch.sigmoid, z, use_reentrant=False),
        hooked,
        with_edited_logits,
    ],
)
def test_bceloss_keeps_all_that_lies_between_it_and_the_sigmoid(probabilities, device):
    def loss(w):
        p = probabilities(w @ w)
        return binary_cross_entropy(p, torch.linspace(0, 1, p.numel(), device=device).view(p.shape))

    w = torch.tensor([[0.5, -1.0], [0.25, 0.75]], device=device)
    loss(own := w.clone().requires_grad_()).backward()
    assert_close(grads(loss, w, autodiff="autograd"), own.grad, rtol=1e-2, atol=2e-3)
