"""Polyak targets."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ftrain
from ftrain import make_train_step, optim

from ..cases import NAN, assert_identical, linear, ones, snapshot, step_on


def following(tau=0.25, inner=None, **others):
    return optim.partition(
        {"target": ("target*", optim.polyak("q", tau)), "q": ("q*", inner or optim.sgd(1.0)), **others}
    )


def td_error(nets, x):
    """The target is not detached: it gets no gradient anyway."""
    return (nets["q"](x) - 1 - 0.9 * nets["target"](x.flip(0))).float().square().mean()


@pytest.mark.parametrize("path", ["reference", "packed"])
def test_it_matches_a_soft_update_in_a_torch_loop(path):
    q = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    nets = nn.ModuleDict({"q": q, "target": copy.deepcopy(q).requires_grad_(False)})
    twin = copy.deepcopy(nets)
    optimizer, step = (
        torch.optim.Adam(twin.q.parameters(), 0.05),
        step_on(path, td_error, following(0.1, optim.adam(0.05)), donate=True),
    )
    state = step.init(nets)
    for x in torch.randn(8, 5, 3):
        state, _ = step(state, x)
        state, _ = step(state, x * NAN)
        optimizer.zero_grad()
        td_error(twin, x).backward()
        optimizer.step()
        for target, online in zip(twin.target.parameters(), twin.q.parameters()):
            target.lerp_(online.detach(), 0.1)
    assert_close(ftrain.write_back(state).state_dict(), twin.state_dict())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_half_target_has_float32_masters_and_its_half_copy_keeps_up(precision):
    q = nn.Linear(2, 2, bias=False).to(torch.bfloat16)
    nn.init.ones_(q.weight)
    loss = lambda nets: (nets["q"].weight.float().sum(), nets["target"].weight[0, 0].float())
    step = make_train_step(loss, following(1e-4), precision, loss_scale=1.0, donate=True)
    state, _ = step(step.init({"q": q, "target": copy.deepcopy(q).requires_grad_(False)}))
    assert_close(state.params["target"]["weight"], torch.full((2, 2), 1 - 1e-4), rtol=0, atol=1e-7)
    state, _ = step(state, hyper={"tau": 1.0})
    assert step(state)[1].aux == -1


@pytest.mark.parametrize("active", ["actor", {"q": torch.tensor(False), "actor": True}])
def test_it_moves_only_with_its_source(active):
    step = make_train_step(linear, following(actor=("actor", optim.sgd(1.0))))
    grads = ones("q", "actor")
    before, _ = step(step.init(ones("q", "target", "actor")), grads)
    kept = snapshot(before.params)
    state, _ = step(before, grads, active=active)
    assert [leaf[0, 0] for leaf in state.params.values()] == [0, 0.75, -1]
    assert state.opt_state["target"]["count"] == 1
    assert_identical(before.params, kept)


def test_a_later_loss_sees_the_target_that_has_moved():
    losses = {"q": lambda p: p["q"].sum(), "actor": lambda p: (p["actor"] * p["target"]).sum()}
    step = make_train_step(losses, following(actor=("actor", optim.sgd(1.0))))
    state, _ = step(step.init(ones("q", "target", "actor")))
    assert [leaf[0, 0] for leaf in state.params.values()] == [0, 0.75, 0.25]


def test_a_schedule_makes_hard_updates():
    step = make_train_step(linear, following(lambda count: (count % 3 == 2).float()))
    state, seen = step.init(ones("q", "target")), []
    for _ in range(6):
        state, _ = step(state, ones("q"))
        seen.append(state.params["target"][0, 0].item())
    assert seen == [1, 1, -2, -2, -2, -5]


def test_leaves_pair_by_name_whatever_their_order():
    step = make_train_step(lambda p: p["q"]["a"].sum(), following(1.0))
    state, _ = step(step.init({"q": ones("a", "b"), "target": ones("b", "a")}))
    assert_close(state.params["target"], {"a": torch.zeros(2, 2), "b": torch.ones(2, 2)})


@pytest.mark.parametrize("target", [ones("a"), ones("a", "c"), ones("a", "b", shape=(2, 1))])
def test_a_target_unlike_its_source_is_refused(target):
    with pytest.raises(ValueError, match=r"don't pair up.*deepcopy"):
        make_train_step(linear, following()).init({"q": ones("a", "b"), "target": target})


def test_a_target_that_is_the_source_itself_is_refused():
    q = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="more than one partition"):
        make_train_step(td_error, following()).init({"q": q, "target": q})
