"""Narrow state on several ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import ftrain
from ftrain import Microbatches, optim

from ..cases import assert_identical, squared
from ..narrow.cases import policy
from .scenes import SHARDS, assert_same_on_all_ranks, step_for, whole_leaves


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(65, 67), nn.Tanh(), nn.Linear(67, 71))


def trains_and_resumes(mesh, shard, path):
    options = {"loss": squared, "spec": optim.adamw(0.01, eps=1e-3), "precision": policy()}
    step, alone = step_for(mesh, shard, donate=True, **options), step_for(None, None, **options)
    state, expected, batches = step.init(net()), alone.init(net()), torch.randn(5, mesh.size(), 2, 65)
    for batch in batches[:3]:
        state, expected = step(state, batch[dist.get_rank()])[0], alone(expected, Microbatches(list(batch)))[0]
    if shard or not dist.get_rank():
        ftrain.save(path, state)
    dist.barrier()
    assert path.stat().st_size < 6.5 * (65 * 67 + 67 * 71)
    read = ftrain.load(path, alone.init(net()))
    assert_close(whole_leaves(state.replace().params), whole_leaves(expected.params), rtol=0, atol=2e-3)
    assert (read.params["0.weight"] - net()[0].weight).abs().max() > 1e-2
    assert_identical(read.params, whole_leaves(state.replace().params))

    others = [ftrain.load(path, step.init(net())), step.init(state)]
    for batch in batches[3:]:
        state, *others = (step(each, batch[dist.get_rank()])[0] for each in (state, *others))
    assert_same_on_all_ranks(state)
    for other in others:
        assert_identical(whole_leaves(other), whole_leaves(state))


@pytest.mark.parametrize("shard", SHARDS)
def test_narrow_state_trains_like_one_process_and_resumes_bit_for_bit(crews, shard, tmp_path):
    crews(3).run(trains_and_resumes, shard, tmp_path / "run")
