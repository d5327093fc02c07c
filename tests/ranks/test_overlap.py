"""Buckets that are reduced during the backward pass, buffers in one collective, and whole-leaf rules on shards."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ftrain
from ftrain import Microbatches, optim, tree
from ftrain._distributed import buckets, buffers
from ftrain._distributed.process_groups import ProcessGroups
from ftrain._state.sharding import full_tensor, to_local

from ..cases import assert_identical, squared
from .scenes import SHARDS, Experts, assert_like_one_process, batch_of, step_for, whole_leaves


def order_of_events(mesh, shard):
    model, events, start = nn.Sequential(*(nn.Linear(6, 6) for _ in range(8))), [], buckets.Bucket.start_sum
    model.register_parameter("unused", nn.Parameter(torch.ones(6)))

    def loss(model, x):
        hidden = model[0](x)
        hidden.register_hook(lambda grad: events.append("first layer"))
        return squared(model[1:], hidden)

    step = step_for(mesh, shard, loss)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets.Bucket, "start_sum", lambda *args: events.append("bucket") or start(*args))
        step(step.init(model), Microbatches(list(torch.randn(2, 3, 6))))
    assert events[:16] == ["first layer", *["bucket"] * 14, "first layer"]
    assert set(events[16:]) == {"bucket"}


@pytest.mark.parametrize("shard", SHARDS[:2])
def test_buckets_leave_during_the_last_backward_pass(crews, shard):
    crews(2).run(order_of_events, shard)


def late_gradients(mesh, shard):
    def loss(model, x):
        x = model[0](x)
        for _ in range(2):
            x = checkpoint(model[1], x.tanh(), use_reentrant=True)
        return x.square().mean()

    calls = [list(torch.randn(2, 3, 4))] * 2
    assert_like_one_process(mesh, shard, calls, nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), loss=loss)


@pytest.mark.parametrize("shard", SHARDS[:2])
def test_a_gradient_that_comes_after_its_bucket_has_left_counts(crews, shard):
    crews(2).run(late_gradients, shard)


def agreeing_on_buffers(mesh):
    rank, calls, all_reduce = dist.get_rank(), [], dist.all_reduce
    old = {"a": torch.zeros(3, dtype=torch.int8), "b": torch.zeros(2, dtype=torch.float64), "c": torch.zeros(())}
    by_rank = [
        {"a": old["a"] - k, "b": old["b"] - 0.1 * (k + 1), "c": torch.tensor([1.0, 2.0, -torch.inf][k])}
        for k in range(3)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_reduce", lambda *args, **kwargs: calls.append(all_reduce(*args, **kwargs)))
        agreed = buffers.sync_buffers(ProcessGroups(mesh, []), old, by_rank[rank], torch.device("cpu"))
    assert_identical((agreed, len(calls)), ({name: by_rank[k][name] for name, k in zip("abc", (1, 0, 2))}, 1))


def test_buffers_are_agreed_in_one_collective(crews):
    crews(3).run(agreeing_on_buffers)


RULES = {
    "muon": optim.partition({"m": ("*experts*weight", optim.muon(0.02)), "rest": (..., optim.sgd(0.05))}),
    "adafactor": optim.ema(optim.adafactor(0.05), 0.5),
    "prodigy": optim.prodigy(d0=1e-2, eps=1e-4),
    "noise": optim.chain(optim.clip_by_leaf_norm(0.1), optim.add_noise(0.01, 0.5, seed=0), optim.sgd(0.1, 0.9)),
}


def whole_leaf_rules(mesh, shard, name, path):
    calls = [[batch_of(route=(k,)) for k in range(2)] for _ in range(2)]
    state, _ = assert_like_one_process(mesh, shard, calls, spec=RULES[name], tolerance=1e-3 if name == "muon" else 1e-5)
    slots = [leaf for leaf in tree.leaves(state.opt_state) if leaf.shape == (7, 7)]
    assert {to_local(leaf).numel() for leaf in (*slots, state.params["experts.1.weight"])} <= {21, 28}

    ftrain.save(path, state)
    step, alone = step_for(mesh, shard, spec=RULES[name]), step_for(None, None, spec=RULES[name])
    unsharded = ftrain.load(path, alone.init(Experts()))
    for other in (ftrain.load(path, step.init(Experts())), step.init(state), step.init(unsharded), alone.init(state)):
        assert_close(*(tree.map(full_tensor, each.opt_state) for each in (other, state)), rtol=0, atol=0)
    resumed = [step(each, calls[0][0])[0] for each in (state, step.init(unsharded))]
    assert_identical(*(whole_leaves(each.params) for each in resumed))


@pytest.mark.parametrize(("shard", "name"), list(zip(SHARDS[1:] * 2, RULES)))
def test_rules_that_need_whole_leaves_keep_sharded_state(crews, shard, name, tmp_path):
    crews(2).run(whole_leaf_rules, shard, name, tmp_path / "run")
