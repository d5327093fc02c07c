"""Half-precision products computed in float32 and rounded: the numbers of half precision, without its CPU kernels."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from ftrain import DynamicScale, Policy, make_train_step, optim
from ftrain._base import internals
from ftrain._grad import emulation

from ..cases import ENGINES, one_step

DTYPES = [torch.float16, torch.bfloat16]
PRODUCTS = {
    "linear": (F.linear, (3, 8), (5, 8), (5,)),
    "linear without bias": (F.linear, (2, 3, 8), (5, 8)),
    "matmul": (torch.matmul, (2, 3, 8), (2, 8, 5)),
    "matrix and vector": (lambda a, v: a @ v[0], (3, 8), (1, 8)),
    "baddbmm": (lambda c, a, b: torch.baddbmm(c, a, b, beta=0.5, alpha=2), (2, 3, 5), (2, 3, 8), (2, 8, 5)),
    "einsum": (lambda a, b: torch.einsum("bik,jk->bij", a, b), (2, 3, 8), (5, 8)),
    "conv1d": (F.conv1d, (2, 3, 6), (4, 3, 2), (4,)),
    "grouped conv2d": (lambda x, w: F.conv2d(x, w, padding=1, groups=2), (2, 4, 3, 3), (4, 2, 2, 2)),
    "conv_transpose2d": (lambda x, w: F.conv_transpose2d(x, w, stride=2), (1, 2, 3, 3), (2, 3, 2, 2)),
    "attention": (lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), *[(1, 2, 4, 8)] * 3),
    "masked attention": (
        lambda *qkv: F.scaled_dot_product_attention(*qkv, torch.ones(4, 4).triu() > 0),
        *[(1, 2, 4, 8)] * 3,
    ),
}


class Kernels(internals.DispatchMode):
    """The dtypes in which products reach the CPU's kernels."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(word in func.__name__ for word in ("mm.", "mv.", "convolution", "attention")):
            self.dtypes.add(args[0].dtype)
        return func(*args, **(kwargs or {}))


def gradients(function, operands, policy, **options):
    def loss(operands):
        y = function(*operands)
        return y.float().square().sum(), y

    with Kernels() as kernels:
        state, info = one_step(loss, operands, precision=policy, loss_scale=None, **options)
    return info.aux, [old - new for old, new in zip(operands, state.params)], kernels.dtypes


@pytest.mark.parametrize("autodiff", ENGINES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_runs_in_float32_and_gives_stock_autocasts_numbers(name, dtype, autodiff):
    function, *shapes = PRODUCTS[name]
    operands = [torch.randn(shape) for shape in shapes]
    y, grads, kernels = gradients(function, operands, Policy(dtype, emulate=True), autodiff=autodiff)
    with torch.autocast("cpu", dtype):
        stock = function(*(operand.requires_grad_() for operand in operands))
    expected = torch.autograd.grad(stock.float().square().sum(), operands)
    assert kernels == {torch.float32}
    for got, want in zip((y, *grads), (stock.detach(), *expected)):
        assert_close(got, want, rtol=0, atol=2 * torch.finfo(dtype).eps * want.abs().max().item())


@pytest.mark.parametrize("dtype", DTYPES)
def test_it_is_the_exact_product_of_the_rounded_operands_rounded_once(dtype):
    a, b = torch.randn(4, 8), torch.randn(8, 4)
    y, _, _ = gradients(torch.matmul, [a, b], Policy(dtype, emulate=True))
    assert torch.equal(y, (a.to(dtype).double() @ b.to(dtype).double()).to(dtype))
    assert not torch.equal(y, (a @ b).to(dtype))


@pytest.mark.parametrize(
    ("emulate", "has_units", "expected"),
    [(None, False, torch.float32), (None, True, torch.half), (False, False, torch.half), (True, True, torch.float32)],
)
def test_the_policy_decides_and_by_default_the_cpu(emulate, has_units, expected, monkeypatch):
    monkeypatch.setattr(emulation, "has_matrix_units", lambda dtype: has_units)
    assert gradients(torch.matmul, [torch.ones(2, 2), torch.ones(2, 2)], Policy(emulate=emulate))[2] == {expected}


def scalar_product(kind):
    """Of two 1 by 1 matrices."""
    return {
        "linear": F.linear,
        "matmul": lambda x, w: (x[None] @ w[None])[0],
        "convolution": lambda x, w: F.conv1d(x[None], w[None])[0],
    }[kind]


@pytest.mark.parametrize("emulate", [True, False])
@pytest.mark.parametrize("kind", ["linear", "matmul", "convolution"])
@pytest.mark.parametrize(
    ("x", "w", "scale", "loss", "grad"),
    [
        pytest.param(256.0, 256.0, 1.0, torch.inf, 256.0, id="forward overflow"),
        pytest.param(2.0**-13, 2.0**-13, 1.0, 0.0, 2.0**-13, id="forward underflow"),
        pytest.param(256.0, 1.0, 256.0, 256.0, torch.inf, id="backward overflow"),
        pytest.param(2.0**-13, 1.0, 2.0**-13, 2.0**-13, 0.0, id="backward underflow"),
        pytest.param(2.0**-13, 1.0, 2.0**-11, 2.0**-13, 2.0**-13, id="smallest subnormal"),
    ],
)
def test_fp16_overflows_and_underflows_as_it_does_in_hardware(x, w, scale, loss, grad, kind, emulate):
    function = lambda w, x: scalar_product(kind)(x, w).sum()
    step = make_train_step(function, optim.sgd(), Policy(emulate=emulate), loss_scale=scale)
    state, x = step.init(torch.full((1, 1), w)), torch.full((1, 1), x)
    _, info = step(state, x)
    assert (info.loss, step.grad(state, x), info.found_inf) == (loss, grad, torch.inf in (loss, grad))


def test_attention_overflows_in_its_backward_pass():
    def loss(value):
        queries = torch.zeros(1, 1, 4, 8)
        return F.scaled_dot_product_attention(queries, queries[:, :, :1], value).float().sum()

    step = make_train_step(loss, optim.sgd(), Policy(emulate=True), loss_scale=DynamicScale(2.0**14))
    state, first = step(step.init(torch.ones(1, 1, 1, 8)))
    assert (first.found_inf, step(state)[1].found_inf) == (True, False)
