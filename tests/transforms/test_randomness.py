"""Under vmap, each member draws what it would by itself."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import vmap

import ftrain
from ftrain import ClipPerExample, Microbatches, make_train_step, optim

from .cases import TOLERANCES, assert_members_equal_solo_runs, mlp, regression, rows

SHARED = torch.linspace(0.1, 0.9, 20).view(4, 5)
DRAWS = {
    "dropout": lambda x: F.dropout(x.T) + F.dropout(SHARED.T),
    "channels": F.dropout1d,
    "like": lambda x: torch.randn_like(x.T) + torch.rand_like(SHARED.T),
    "factories": lambda x: torch.rand(()) + torch.randn(30) + torch.randint(9, (30,)),
    "randperm": lambda x: torch.randperm(9) + 10 * torch.randperm(9),
    "multinomial": lambda x: torch.multinomial(x, 3) + torch.multinomial(x[0], 3),
    "normal": lambda x: torch.normal(SHARED[0], x) + torch.normal(x, SHARED),
    "in place": lambda x: x.clone().bernoulli_(SHARED) + F.gumbel_softmax(x),
    "poisson": lambda x: torch.poisson(9 * x),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=0.5),
    "inner vmap": vmap(lambda row: row * torch.rand(5) + torch.randperm(5), randomness="different"),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_each_kind_of_draw_equals_the_solo_runs(draw):
    step = make_train_step(lambda w, x: (w.sum(), draw(x)), optim.sgd())
    states = [step.init(torch.ones(1), seed=seed) for seed in range(4)]
    _, infos = assert_members_equal_solo_runs(step, states, SHARED.repeat(4, 1, 1), randomness="different")
    assert not all(torch.equal(infos.aux[0], other) for other in infos.aux[1:])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_dropout_follows_each_members_seed_count_and_microbatch(precision):
    step = make_train_step(regression, optim.sgd(0.1), precision, loss_scale=4.0)
    states = [step.init(mlp(nn.Dropout()), seed=seed) for seed in (1, 2, 2)]
    states[2], _ = step(states[2], rows(8))
    batches = Microbatches([rows(3, 4), rows(3, 4)])
    before = torch.get_rng_state()
    assert_members_equal_solo_runs(step, states, batches, randomness="different", tolerance=TOLERANCES[precision])
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_members_of_one_seed_draw_alike(randomness):
    step = make_train_step(lambda w: (F.dropout(w) * torch.rand(9)).sum(), optim.sgd(1.0))
    stack, _ = assert_members_equal_solo_runs(step, [step.init(torch.ones(9))] * 2, randomness=randomness)
    assert torch.equal(*stack.params)


def test_tasks_that_share_one_state_draw_independently():
    step = make_train_step(lambda w, x: (w * x * torch.rand(3)).sum(), optim.sgd(1.0))
    stack, _ = vmap(step, in_dims=(None, 0), randomness="different")(step.init(torch.ones(3)), torch.ones(2))
    assert not torch.equal(*stack.params)


def test_per_example_dropout_and_noise_equal_the_solo_runs():
    step = make_train_step(regression, optim.sgd(0.1), per_example=ClipPerExample(0.5, 1.0, chunk_size=3))
    states = [step.init(mlp(nn.Dropout()), seed=seed) for seed in range(2)]
    assert_members_equal_solo_runs(step, states, rows(2, 7), randomness="different")


@pytest.mark.parametrize(("middle", "clip"), [(nn.Dropout(), None), (nn.Identity(), ClipPerExample(1.0, 1.0))])
def test_a_draw_without_a_choice_of_randomness_says_which_to_make(middle, clip):
    step = make_train_step(regression, optim.sgd(), per_example=clip)
    with pytest.raises(RuntimeError, match='randomness="different"'):
        vmap(step)(ftrain.stack([step.init(mlp(middle))] * 2), rows(2, 3))
