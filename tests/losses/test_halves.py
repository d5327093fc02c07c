"""`value_and_grad` and `update(value=)`, which together are a whole step."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import ftrain
from ftrain import DynamicScale, Loss, Microbatches, make_train_step, optim, tree

from ..cases import NAN, PRECISIONS, assert_identical, batchnorm_net, ones, squared
from .gan import LOSSES, gan, generate, sgds


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.drop, self.idle, self.last, self.calls = (
            batchnorm_net(),
            nn.Dropout(0.3),
            nn.Linear(1, 1),
            None,
            0,
        )
        self.mean = nn.Parameter(torch.zeros(4), requires_grad=False)

    def forward(self, x):
        self.mean.data.lerp_(x.mean(0), 0.5)
        self.calls, before, self.last = self.calls + 1, self.last, x.mean()
        return self.net(self.drop(x - self.mean + (0 if before is None else before))) / self.calls


@given(
    st.sampled_from(PRECISIONS), st.lists(st.sampled_from([1.0, NAN, 1e6, None]), min_size=1, max_size=4), st.booleans()
)
def test_with_unchanged_gradients_the_halves_are_the_step(precision, gains, is_split):
    def loss(model, x, gain):
        value = squared(model, x)
        return None if gain is None else value * gain, x.max()

    spec = optim.chain(optim.skip_large_gradients(1e4), optim.ema(optim.adamw(0.1), buffers=True))
    scale = DynamicScale(64.0, growth_interval=2)
    step = make_train_step(loss, spec, precision, loss_scale=scale, mutable=["last", "calls", "mean"], leaf_norms=True)
    whole = halves = step.init(Remembers())
    for gain in gains:
        x = Microbatches.split(torch.randn(8, 4), 2) if is_split else torch.randn(8, 4)
        whole, expected = step(whole, x, gain)
        value, grads = step.value_and_grad(halves, x, gain)
        halves, info = step.update(halves, grads, value=value)
        assert_close(tree.leaves(info), tree.leaves(expected), equal_nan=True)
        assert_close(tree.leaves(halves), tree.leaves(whole))
        assert halves.buffers["calls"] == whole.buffers["calls"]


@pytest.mark.parametrize("active", ["disc", "gen"])
def test_a_dict_of_losses_gives_a_dict_of_values(active):
    step = make_train_step(LOSSES, sgds("disc", "gen"), shared=generate)
    state, real = step.init(gan()), torch.randn(8, 4)
    values, grads = step.value_and_grad(state, real, active=active)
    assert [key for key, value in values.items() if value.loss is not None] == [active]
    assert_close(tree.leaves(step.update(state, grads, value=values)), tree.leaves(step(state, real, active=active)))


def test_each_loss_of_a_dict_gets_the_buffers_that_the_one_before_left():
    step = make_train_step(LOSSES, sgds("disc", "gen", lr=0.0), shared=generate)
    state, real = step.init(gan()), torch.randn(8, 4)
    values, grads = step.value_and_grad(state, real)
    assert_close(tree.leaves(step.update(state, grads, value=values)), tree.leaves(step(state, real)))


def test_a_value_shows_its_buffers_and_an_edit_of_them_is_honoured():
    step = make_train_step(squared, optim.sgd())
    state = step.init(batchnorm_net())
    value, grads = step.value_and_grad(state, torch.randn(8, 4))
    assert (value.buffers["1.num_batches_tracked"], state.buffers["1.num_batches_tracked"]) == (1, 0)
    assert repr(value).startswith("Value(loss=")
    value.buffers["1.running_mean"] = torch.ones(6)
    new, _ = step.update(state, grads, value=value)
    value.buffers["1.running_mean"].zero_()
    assert new.buffers["1.running_mean"].sum() == 6


def test_dense_gives_zeros():
    step = make_train_step(lambda p: p["a"].sum(), optim.sgd())
    state = step.init(ones("a", "b"))
    assert isinstance(step.value_and_grad(state)[1]["b"], ftrain.Zero)
    assert_identical(step.value_and_grad(state, dense=True)[1], [torch.ones(2, 2), torch.zeros(2, 2)])


def test_the_halves_run_under_vmap():
    def halves(state, x):
        value, grads = step.value_and_grad(state, x)
        return value, step.update(state, grads, value=value)[0]

    step = make_train_step(squared, optim.sgd(0.1))
    states, x = [step.init(batchnorm_net())] * 2, torch.randn(2, 8, 4)
    value, stack = torch.func.vmap(halves)(ftrain.stack(states), x)
    expected, info = step(states[1], x[1])
    assert_close([value.loss[1], tree.leaves(ftrain.member(stack, 1))], [info.loss, tree.leaves(expected)])


def test_grad_warns_once_where_buffers_move():
    step, x = make_train_step(squared, optim.sgd()), torch.randn(8, 4)
    (still := batchnorm_net())[1].eval()
    step.grad(step.init(still), x)
    state = step.init(batchnorm_net())
    with pytest.warns(UserWarning, match=r"step\.grad drops them.*value_and_grad"):
        step.grad(state, x)
    step.grad(state, x)


def test_bad_input():
    step = make_train_step(squared, optim.sgd())
    state, x = step.init(batchnorm_net()), torch.randn(8, 4)
    value, grads = step.value_and_grad(state, x)
    with pytest.raises(ValueError, match="from a state at step 0, and update was given one at step 1"):
        step.update(step(state, x)[0], grads, value=value)
    with pytest.raises(TypeError, match=r"first result of step\.value_and_grad"):
        step.update(state, grads, value=value.loss)
    with pytest.raises(TypeError, match="takes no hyper="):
        step.value_and_grad(state, x, hyper={"lr": 1.0})


def test_two_losses_of_one_partition_have_no_single_gradient_while_both_run():
    step = make_train_step({"a": lambda p: p["a"].sum(), "r1": Loss(lambda p: p["a"].sum(), "a", every=2)}, sgds("a"))
    state = step.init(ones("a"))
    with pytest.raises(ValueError, match="no single gradient"):
        step.grad(state)
    with pytest.raises(ValueError, match="would apply its gradients twice"):
        step.update(state, ones("a"))
    state, _ = step(state)
    assert_identical(step.update(state, step.grad(state))[0], step(state)[0])


def test_the_dense_zeros_of_a_loss_that_sat_out_are_no_step():
    step = make_train_step(lambda p: None, optim.adamw(0.1))
    state = step.init(ones("a"))
    value, grads = step.value_and_grad(state, dense=True)
    assert not step.update(state, tree.map(torch.neg, grads), value=value)[1].applied
    assert step.update(state, ones("a"), value=value)[1].applied


@pytest.mark.parametrize("cause", ["spike", "toggle"])
def test_a_later_loss_does_not_get_the_buffers_of_a_skipped_one(cause):
    parts = {
        "disc": optim.chain(optim.skip_large_gradients(1e-9 if cause == "spike" else 1e9), optim.sgd()),
        "gen": optim.sgd(),
    }
    step = make_train_step(LOSSES, optim.partition({k: (f"{k}.*", v) for k, v in parts.items()}), shared=generate)
    state, real, active = step.init(gan()), torch.randn(8, 4), {"disc": torch.tensor(cause == "spike"), ...: True}
    values, grads = step.value_and_grad(state, real, active=active)
    found = step.update(state, grads, value=values, active=active)
    assert_close(tree.leaves(found), tree.leaves(step(state, real, active=active)))
