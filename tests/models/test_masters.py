"""In half precision, arithmetic on a weight sees the float32 master, as under autocast."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from ftrain import make_train_step, optim

ANCHOR = torch.linspace(0.3, 0.9, 6).view(2, 3)
ROWS = torch.tensor([1, 0, 1])
DIFFERENCES = {
    "minus": lambda w, a: w - a,
    "from the right": lambda w, a: a - w,
    "torch.sub": lambda w, a: torch.sub(w, a),
    "by keyword": lambda w, a: torch.sub(input=w, other=a),
    "plus": lambda w, a: w + (-a),
    "scaled": lambda w, a: 3 * w - 3 * a,
    "flattened": lambda w, a: w.flatten() - a.flatten(),
    "transposed": lambda w, a: w.T.reshape(-1) - a.T.reshape(-1),
    "sliced": lambda w, a: w[1, :2] - a[1, :2],
    "chunked": lambda w, a: w.chunk(2)[1] - a.chunk(2)[1],
    "iterated": lambda w, a: torch.stack([row - other for row, other in zip(w, a)]),
    "looked up": lambda w, a: w[ROWS] - a[ROWS],
    "float": lambda w, a: w.float() - a,
    "double": lambda w, a: w.to(torch.float64) - a,
    "vector": lambda w, a: parameters_to_vector([w, w]) - a.flatten().repeat(2),
    "detached": lambda w, a: (w.detach() - a) + (w - a),
    "anchor like the weight": lambda w, a: (w - a.to(w)) + (w - a.type_as(w)),
    "anchor in its dtype": lambda w, a: w - a.to(w.dtype),
    "by keyword in a list": lambda w, a: torch.cat(tensors=[w, w]) - a.repeat(2, 1),
    "flipped": lambda w, a: w.flip(0) - a.flip(0),
    "mse_loss": lambda w, a: F.mse_loss(w, a),
    "dist": lambda w, a: torch.dist(w, a + 0.001) - torch.dist(a, a + 0.001),
    "foreach": lambda w, a: torch._foreach_sub([w], [a])[0],
    "checkpointed": lambda w, a: checkpoint(torch.sub, w, a, use_reentrant=False),
}


def layer():
    (model := nn.Linear(3, 2, bias=False)).weight.data.copy_(ANCHOR)
    return model


@pytest.mark.parametrize("difference", DIFFERENCES.values(), ids=DIFFERENCES)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("as_module", [False, True])
def test_the_distance_from_the_first_weights_is_zero(difference, precision, as_module):
    def loss(params):
        return difference(params.weight if as_module else params, ANCHOR).abs().sum()

    step = make_train_step(loss, optim.sgd(), precision, loss_scale=None)
    assert step(step.init(layer() if as_module else ANCHOR))[1].loss == 0


@pytest.mark.parametrize("how", ["eager", "jit", "sam", "compiled"])
def test_a_proximal_term_trains_as_in_float32(how):
    def loss(model):
        return 1000 * (model.weight - (ANCHOR + 1e-4)).square().sum()

    def trained(precision):
        spec = optim.sam(optim.sgd(1e-4), 1e-4) if how == "sam" else optim.sgd(1e-4)
        function = torch.compile(loss, backend="aot_eager", fullgraph=True) if how == "compiled" else loss
        step = make_train_step(function, spec, precision, jit=how == "jit")
        state = step.init(layer())
        for _ in range(3):
            state, _ = step(state)
        return state.params["weight"] - ANCHOR

    assert_close(trained("bf16"), trained("fp32"), rtol=0.02, atol=0)


def test_rows_that_the_loss_has_written_to_keep_what_it_wrote():
    def loss(w):
        rows = w[ROWS]
        rows *= 0
        return (rows + torch.ones(())).sum()

    step = make_train_step(loss, optim.sgd(), "bf16")
    assert step(step.init(ANCHOR))[1].loss == 9
