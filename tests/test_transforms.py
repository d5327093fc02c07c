"""The step inside torch.func's transforms."""

import pytest
import torch
from torch.testing import assert_close

from ftrain import DynamicScale, make_train_step, optim, tree

from .cases import NAN, batchnorm_net, squared


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_each_member_under_vmap_equals_its_solo_run(precision):
    step = make_train_step(squared, optim.sgd(momentum=0.9), precision, loss_scale=DynamicScale(4), donate=True)
    states, rates, batches = [step.init(batchnorm_net()) for _ in range(3)], torch.rand(3), torch.randn(3, 8, 4)
    batches[1] = NAN
    stacked = tree.map(lambda *leaves: torch.stack(leaves), *states)
    together = torch.func.vmap(lambda state, lr, x: step(state, x, hyper={"lr": lr}))(stacked, rates, batches)
    assert together[1].applied.tolist() == [True, False, True]
    for i, state in enumerate(states):
        solo = step(state, batches[i], hyper={"lr": rates[i]})
        member = [leaf[i] for leaf in tree.leaves(together)]
        assert_close(member, tree.leaves(solo), equal_nan=True, rtol=0, atol=1e-5 if precision == "fp32" else 5e-3)


@pytest.mark.parametrize("spec", [optim.sgd(momentum=0.9), optim.chain(optim.clip_by_global_norm(1.0), optim.adamw())])
def test_meta_gradients_match_finite_differences(spec):
    x = torch.tensor([1.0, 2.0, 0.0], dtype=torch.float64)  # the last weight has a zero gradient
    step = make_train_step(lambda w: (w * x).sin().square().sum(), spec)

    def after_training(w, lr):
        state = step.init(w)
        for _ in range(3):
            state, info = step(state, hyper={"lr": lr})
        return state.params.square().sum() + info.loss

    w, lr, h = torch.randn(3, dtype=torch.float64), torch.tensor(0.1, dtype=torch.float64), 1e-6
    by_w, by_lr = torch.func.grad(after_training, (0, 1))(w, lr)
    expected = [
        (after_training(w + h * e, lr) - after_training(w - h * e, lr)) / (2 * h) for e in torch.eye(3).double()
    ]
    assert_close(by_w, torch.stack(expected), rtol=1e-5, atol=1e-7)
    assert_close(by_lr, (after_training(w, lr + h) - after_training(w, lr - h)) / (2 * h), rtol=1e-5, atol=1e-7)


def test_a_state_made_outside_is_untouched_by_a_transform():
    step = make_train_step(lambda w: w.square().sum(), optim.sgd(), donate=True)
    state = step.init(torch.ones(2))
    assert (
        torch.func.grad(lambda lr: step(state, hyper={"lr": lr})[0].params.sum() + state.step)(torch.tensor(0.1)) == -4
    )
    assert (state.params.numpy().tolist(), state.step.numpy()) == ([1, 1], 0)


def test_what_cannot_run_under_a_transform_says_so():
    half = make_train_step(lambda w: w.sum(), optim.sgd(), "fp16")
    with pytest.raises(RuntimeError, match="fp16 step can't be differentiated"):
        torch.func.grad(lambda w: half(half.init(w))[0].params.sum())(torch.ones(2))
    step = make_train_step(lambda w: w.sum() + w.detach().numpy().sum(), optim.sgd())
    with pytest.raises(RuntimeError, match="needs the autograd engine"):
        torch.func.vmap(lambda w: step(step.init(w))[0].params)(torch.ones(3, 2))
