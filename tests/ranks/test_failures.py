"""Ranks that disagree or fail get an error on every rank, and never hang or drift."""

import os
import pickle
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

import ftrain
from ftrain import make_train_step, optim
from ftrain._distributed import buckets

from ..cases import each, ones, squared
from .scenes import SHARDS, Experts, assert_same_on_all_ranks, batch_of, regression, step_for, whole_leaves


def disagreements(mesh, shard):
    rank = dist.get_rank()
    step = step_for(mesh, shard, lambda p: sum(leaf.sum() for leaf in p.values()), each("ab", optim.sgd(0.1)))
    with pytest.raises(RuntimeError, match=r"disagree on the leaf 'b': rank 0 has .*\(2, 2\).*rank 1 has .*\(2, 3\)"):
        step.init(ones("a") | ones("b", shape=(2, 2 + rank)))
    with pytest.raises((ValueError, RuntimeError), match="Partition 'b' has no trainable leaf"):
        step.init(ones("a", "b") if rank else ones("a"))
    state = step.init(ones("a", "b"))
    for keywords, message in [
        ({"active": "ab"[rank]}, "disagree on active"),
        ({"active": "ac"[rank]}, "Unknown partition 'c'"),
        ({"active": {"a": True, "b": torch.tensor(bool(rank))}}, "disagree on .*active"),
        ({"hyper": {"lr": 0.1 * rank}}, "disagree on .*lr"),
        ({"hyper": {"lr": torch.tensor(0.1 * rank)}}, "disagree on .*lr"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            step(state, **keywords)
    later, _ = step(state)
    with pytest.raises(RuntimeError, match="disagree on the number of the step"):
        step(later if rank else state)
    with pytest.raises(RuntimeError, match="disagree on the call"):
        step.grad(state) if rank else step(state)
    if shard:
        with pytest.raises(RuntimeError, match=r"disagree on the call.*write_back"):
            step(state) if rank else ftrain.write_back(state)
    else:
        later.params["a"].add_(rank)
        with pytest.raises(RuntimeError, match=r"disagree on .*weights"):
            step(later)
        assert_same_on_all_ranks(step(step.init(later))[0])
    assert_same_on_all_ranks(step(state)[0])


def an_error_in_one_loss(mesh, shard):
    def loss(model, fail):
        value = regression(model, batch_of(route=(1, 2)))
        if fail:
            raise KeyError("no such label")
        return value

    step = step_for(mesh, shard, loss, donate=True)
    state, is_culprit = step.init(Experts()), dist.get_rank() == 1
    with pytest.raises(KeyError if is_culprit else RuntimeError, match="no such label"):
        step(state, is_culprit)
    assert step(state, False)[1].applied


def a_buffer_that_fails_on_one_rank(mesh, shard):
    def loss(model, value):
        model.running = value
        return model.weight.sum()

    model, step = nn.Linear(2, 2), step_for(mesh, shard, loss)
    model.register_buffer("running", torch.zeros(1))
    state, info = step(step.init(model), torch.tensor([[1.0], [torch.inf]])[dist.get_rank()])
    assert info.found_inf
    assert state.buffers["running"] == 0
    with pytest.raises(RuntimeError, match="disagree on the buffer 'running'"):
        step(state, torch.ones(1 + dist.get_rank()))


def a_ctrl_c_in_one_loss(mesh, shard):
    def loss(model, stop):
        value = regression(model, batch_of())
        if stop:
            raise KeyboardInterrupt
        return value

    step = step_for(mesh, shard, loss, donate=True)
    state = step.init(Experts())
    with pytest.raises(KeyboardInterrupt):
        step(state, dist.get_rank() == 1)
    assert step(state, False)[1].applied


def buffers_made_in_another_order(mesh, shard):
    def loss(model):
        for name in sorted("ab", reverse=bool(dist.get_rank())):
            model.register_buffer(name, torch.full([2], ord(name) + 10.0 * dist.get_rank()))
        return model.weight.sum()

    step = step_for(mesh, shard, loss)
    state, _ = step(step.init(nn.Linear(2, 2)))
    for own in (state, step.init(state)):
        assert {name: buffer[0] for name, buffer in own.buffers.items()} == {"a": ord("a"), "b": ord("b")}


@pytest.mark.parametrize("shard", SHARDS)
@pytest.mark.parametrize(
    "task",
    [
        disagreements,
        an_error_in_one_loss,
        a_buffer_that_fails_on_one_rank,
        a_ctrl_c_in_one_loss,
        buffers_made_in_another_order,
    ],
)
def test_every_rank_hears_of_it(crews, task, shard):
    crews(2).run(task, shard)


def specs_that_differ(mesh):
    rank = dist.get_rank()
    for spec, message in [
        (optim.sgd(0.1, momentum=0.9, nesterov=bool(rank)), "nesterov"),
        (optim.chain(optim.add_noise(0.1, 0.5, seed=rank), optim.sgd(0.1)), "seed"),
        (optim.from_torch(torch.optim.Adam, amsgrad=bool(rank)), "amsgrad"),
        (optim.adamw(no_decay=["bias", "weight"][rank]), "no_decay"),
    ]:
        step = step_for(mesh, None, squared, spec)
        with pytest.raises(RuntimeError, match=f"disagree on [^:]*{message}"):
            step(step.init(nn.Linear(2, 2)), torch.ones(2))


def states_that_differ(mesh):
    rank, batch = dist.get_rank(), batch_of()
    for spec in (optim.adam(0.1), optim.lamb(0.1), optim.from_torch(torch.optim.Adam)):
        step = step_for(mesh, None, spec=spec)
        first = step.init(Experts())
        for edit in [
            lambda state: state.opt_state["default"]["exp_avg"]["head.weight"],
            lambda state: state.opt_state["default"]["step"]["head.weight"],
            lambda state: state.opt_state["default"]["count"],
        ]:
            state, _ = step(first, batch)
            edit(state).add_(rank)
            with pytest.raises(RuntimeError, match=r"disagree on .*slots"):
                step(state, batch)
        state, _ = step(first, batch)
        with pytest.raises(RuntimeError, match=r"disagree on .*weights"):
            step(state.replace(params=state.params | {"frozen.bias": torch.full([7], float(rank))}), batch)
        resumed = step.init(first if rank else state)  # as if only the first rank had the checkpoint
        assert_close(whole_leaves(step(resumed, batch)[0]), whole_leaves(step(state, batch)[0]), rtol=0, atol=0)


def shards_that_differ(mesh):
    rank, x = dist.get_rank(), torch.ones(2)
    step = step_for(mesh, "params", squared)
    state, pickles = step.init(nn.Linear(2, 2)), [None, None]
    dist.all_gather_object(pickles, pickle.dumps(state))
    assert step(pickle.loads(pickles[rank]), x)[1].loss == step(state, x)[1].loss
    with pytest.raises(ValueError, match=rf"pickled by rank {1 - rank} of 2.*ftrain\.save"):
        pickle.loads(pickles[1 - rank])

    step = step_for(init_device_mesh("cpu", (2, 1)), "params", squared)  # two replicas of the one shard
    state = step.init(nn.Linear(2, 2))
    state.params["weight"].to_local().add_(rank)
    with pytest.raises(RuntimeError, match=r"disagree on .*weights"):
        step(state, x)
    assert_same_on_all_ranks(step(step.init(state), x)[0])


@pytest.mark.parametrize("task", [specs_that_differ, states_that_differ, shards_that_differ])
def test_ranks_never_drift_apart(crews, task):
    crews(2).run(task)


def refusals(mesh):
    for options, message in [
        ({"jit": True}, "jit"),
        ({"per_example": ftrain.ClipPerExample(1.0)}, "per_example"),
        ({"shard": "params", "autodiff": "func"}, "autograd"),
        ({"shard": "zero3"}, "shard must be one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_train_step(squared, optim.sgd(0.1), mesh=mesh, **options)
    sharded, alone, x = step_for(mesh, "params", squared), step_for(None, None, squared), torch.ones(2)
    for step, other in ((sharded, alone), (alone, sharded)):
        with pytest.raises(ValueError, match=r"shard.*step\.init\(state\)"):
            step(other.init(nn.Linear(2, 2)), x)
    with pytest.raises(RuntimeError, match="transform"):
        torch.func.vmap(lambda x, state=sharded.init(nn.Linear(2, 2)): sharded(state, x)[1].loss)(torch.ones(3, 2))  # noqa: B008
    step = step_for(mesh, "params", lambda m: m.weight.data.mul_(2).sum())
    with pytest.raises(RuntimeError, match="change the weight 'weight' in place"):
        step(step.init(nn.Linear(2, 2)))


def test_what_cannot_work_is_refused(crews):
    crews(2).run(refusals)
    with pytest.raises(ValueError, match="needs a mesh"):
        make_train_step(squared, optim.sgd(0.1), shard="params")
    with pytest.raises(TypeError, match="DeviceMesh"):
        make_train_step(squared, optim.sgd(0.1), mesh=2)


def run_with_checkpoints(mesh, folder, die_at):
    def loss(model, x, die):
        hidden = model[:2](x)
        if die:
            os.kill(os.getpid(), signal.SIGKILL)
        return squared(model[2], hidden)

    step, checkpoints = step_for(mesh, "params", loss, precision="fp16"), ftrain.Checkpoints(folder, keep=2)
    state = step.init(nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.5), nn.Linear(6, 2)))
    state = ftrain.load(latest, like=state) if (latest := checkpoints.latest()) else state
    for k in range(first := int(state.step), 6):
        x = torch.randn(8, 4, generator=torch.Generator().manual_seed(10 * k + dist.get_rank())) / 100
        state, _ = step(state, x, k == die_at and dist.get_rank() == 1)
        checkpoints.save(state)
    return first, [leaf.tolist() for leaf in whole_leaves(state)]


def test_a_killed_rank_stops_the_others_and_the_run_resumes(crews, tmp_path):
    (_, expected), _ = crews(2).run(run_with_checkpoints, tmp_path / "whole", None)
    (failed, error), fate = crews(2).attempt(run_with_checkpoints, tmp_path / "cut", 3)
    assert (failed, fate) == (True, (True, "died"))
    assert "Connection" in error, "it was the time limit that stopped rank 0"
    assert crews(2).run(run_with_checkpoints, tmp_path / "cut", None) == [(3, expected)] * 2


def a_ctrl_c_between_two_collectives(mesh):
    step, gather = step_for(mesh, "params"), buckets.Bucket.gather
    state = step.init(Experts())

    def interrupted(self, shards):
        if dist.get_rank() and len(next(iter(self.leaves.values())).shape) > 1:
            patch.undo()
            signal.raise_signal(signal.SIGINT)
        return gather(self, shards)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets.Bucket, "gather", interrupted)
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            step(state, batch_of())
        signal.signal(signal.SIGINT, handler)
    assert step(state, batch_of())[1].applied


def test_a_ctrl_c_leaves_the_ranks_in_step(crews):
    crews(2).run(a_ctrl_c_between_two_collectives)
