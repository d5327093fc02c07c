"""Averages of buffers, and Polyak targets that follow a selector."""

import copy
import pickle

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn
from torch.testing import assert_close

import ftrain
from ftrain import make_train_step, optim

from ..cases import NAN, assert_identical, batchnorm_net, ones, squared

SPEC = optim.ema(optim.sgd(0.1), 0.8, buffers=True)


@pytest.mark.usefixtures("_uncompiled")
@pytest.mark.parametrize("options", [{}, {"donate": True}, {"jit": True}], ids=str)
def test_buffers_are_averaged_as_torchs_averaged_model_does(options):
    twin = copy.deepcopy(model := batchnorm_net())
    average = AveragedModel(twin, avg_fn=get_ema_avg_fn(0.8), use_buffers=True)
    average.update_parameters(twin)
    step, optimizer = make_train_step(squared, SPEC, **options), torch.optim.SGD(twin.parameters(), 0.1)
    state = step.init(model)
    for x in 2 + torch.randn(4, 8, 4):
        state, _ = step(step(state, x)[0], x * NAN)
        optimizer.zero_grad()
        squared(twin, x).backward()
        optimizer.step()
        average.update_parameters(twin)
    assert_close(step.apply(state, squared, x, averaged=True), squared(average.eval(), x))
    expected = average.module.state_dict() | {"1.num_batches_tracked": torch.tensor(4)}
    assert_close(ftrain.write_back(state, averaged=True).state_dict(), expected)


def test_averages_of_buffers_are_saved_pickled_and_carried(tmp_path):
    step, x = make_train_step(squared, SPEC), 2 + torch.randn(8, 4)
    state, _ = step(step.init(batchnorm_net()), x)
    ftrain.save(tmp_path / "state", state)
    loaded = ftrain.load(tmp_path / "state", like=step.init(batchnorm_net()))
    assert state.opt_state["default"]["ema.buffers"]["1.running_mean"].any()
    for other in (loaded, pickle.loads(pickle.dumps(state)), step.init(state), copy.deepcopy(state)):
        assert_identical(step(other, x)[0], step(state, x)[0])


def test_averages_of_buffers_may_begin_in_mid_run():
    before = make_train_step(squared, optim.ema(optim.sgd(0.1), 0.8))
    state, _ = before(before.init(batchnorm_net()), torch.randn(8, 4))
    assert_identical(make_train_step(squared, SPEC).init(state).opt_state["default"]["ema.buffers"], state.buffers)


@pytest.mark.usefixtures("_uncompiled")
@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("losses", [None, "ab"], ids=["one loss", "a loss each"])
def test_a_target_of_several_partitions_moves_where_its_source_did(jit, losses):
    loss = lambda p: p["online"]["a"] + p["online"]["b"]
    parts = {name: (f"online.{name}", optim.sgd(1.0)) for name in "ab"}
    spec = optim.partition(parts | {"target": ("target.*", optim.polyak("online.*", 0.5))})
    step = make_train_step(dict.fromkeys(losses, loss) if losses else loss, spec, jit=jit)
    state, _ = step(step.init({"online": ones("a", "b", shape=()), "target": ones("a", "b", shape=())}))
    assert state.params["target"] == {"a": 0.5, "b": 0.5}
    for off in (False, torch.tensor(False)):
        assert step(state, active={"a": True, "b": off})[0].params["target"] == {"a": -0.25, "b": 0.5}


def test_a_source_that_takes_nothing_is_refused():
    step = make_train_step(sum, optim.partition({"a": ("a", optim.sgd()), "b": ("b", optim.polyak("c.*"))}))
    with pytest.raises(ValueError, match=r"c\.\*"):
        step.init(ones("a", "b"))


@pytest.mark.parametrize("names", [("critic_target", "actor_target"), ("second", "first")], ids=["by name", "by list"])
def test_several_networks_pair_up_by_their_names_or_the_order_of_the_lists(names):
    params = {name: {"w": torch.tensor(float(k))} for k, name in enumerate(("actor", "critic", *names))}
    targets = "*_target.*" if "_" in names[0] else ["first.*", "second.*"]
    spec = optim.partition(
        {"t": (targets, optim.polyak(["actor.*", "critic.*"], 1.0)), "online": (..., optim.sgd(0.0))}
    )
    step = make_train_step(lambda p: p["actor"]["w"] * 1, spec)
    state, _ = step(step.init(params))
    assert [state.params[name]["w"] for name in names] == [1, 0]


def test_a_schedule_for_a_target_of_several_losses_is_refused():
    parts = {name: (f"online.{name}", optim.sgd()) for name in "ab"}
    spec = optim.partition(parts | {"target": ("target.*", optim.polyak("online.*", lambda count: count % 2))})
    with pytest.raises(ValueError, match="Give each source a target partition"):
        make_train_step(dict.fromkeys("ab", len), spec).init({"online": ones("a", "b"), "target": ones("a", "b")})
