"""`leaf_norms=` and `skip_large_gradients`, on every path of the update and in all that reports on a step."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import ftrain
from ftrain import DynamicScale, make_train_step, optim

from ..cases import PATHS, PRECISIONS, assert_identical, linear, ones, step_on, trained

SKIPPING = optim.chain(optim.skip_large_gradients(10.0), optim.clip_by_global_norm(1.0), optim.adamw(0.1))


def gain(p, g):
    return p["a"] * g


@given(st.lists(st.sampled_from([(), (1,), (3, 5), (1030,), (70, 65)]), min_size=1, max_size=4), st.data())
def test_leaf_norms_are_those_of_the_unscaled_gradients(shapes, data):
    path, precision = data.draw(st.sampled_from(PATHS[:2])), data.draw(st.sampled_from(PRECISIONS))
    params = {f"w{k}": torch.ones(shape) for k, shape in enumerate(shapes)}
    grads = {name: torch.randint(-4, 5, leaf.shape).float() for name, leaf in params.items()}
    step = step_on(path, linear, SKIPPING, precision, loss_scale=16.0, leaf_norms=True)
    _, info = step(step.init(params | ones("idle")), grads)
    assert_close(info.leaf_norms, {name: grad.norm() for name, grad in grads.items()} | {"idle": torch.zeros(())})


@pytest.mark.usefixtures("_uncompiled")
@pytest.mark.parametrize("jit", ["update", True])
@pytest.mark.parametrize("spec", [optim.sgd(), optim.lamb()], ids=["fused", "whole leaves"])
def test_leaf_norms_cover_the_active_partitions_and_reach_the_logs(jit, spec):
    step = make_train_step(linear, optim.partition({k: (k, spec) for k in "ab"}), jit=jit, leaf_norms=True)
    _, info = step(step.init(ones("a", "b")), {"a": torch.tensor(1.0), "b": torch.tensor(3.0)}, active="b")
    assert info.leaf_norms == {"b": 6}
    assert ftrain.to_floats(info)["leaf_norms/b"] == 6
    assert "leaf_norms=" in repr(info)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_spike_is_an_atomic_skip_that_leaves_the_scale(path, precision):
    step = step_on(path, linear, SKIPPING, precision, loss_scale=DynamicScale(4.0, growth_interval=2))
    state, _ = step(step.init(ones("a")), {"a": 4.0})
    after, info = step(state, {"a": 6.0})
    assert (info.applied, info.found_inf, info.grad_norm, info.skipped_in_a_row, after.loss_scale) == (0, 0, 12, 1, 4)
    assert_identical(trained(after), trained(state))
    assert step(after, {"a": 5.0})[1].applied
    assert "not fused" not in str(step)


def test_inside_a_partition_it_judges_that_partitions_norm_and_skips_the_whole_loss():
    spec = optim.partition(
        {"a": ("a", optim.chain(optim.skip_large_gradients(1.0), optim.sgd())), "b": ("b", optim.sgd())}
    )
    step = make_train_step(linear, spec)
    state = step.init(ones("a", "b", shape=()))
    assert step(state, {"a": 0.5, "b": 9.0})[1].applied
    assert step(state, {"a": 2.0, "b": 1.0})[0].params["b"] == 1
    assert step(state, {"a": 2.0, "b": 1.0}, hyper={"max_norm": 3.0})[1].applied
    assert step(state, {"a": 2.0, "b": 1.0}, active={"a": torch.tensor(False), "b": True})[1].applied


def test_a_history_and_a_diagnosis_tell_a_spike_from_sitting_out():
    step = make_train_step(lambda p, g: gain(p, g) if g else None, SKIPPING, leaf_norms=True)
    state = step.init(ones("a", shape=()))
    _, history = ftrain.fit(step, state, [1.0, 50.0, 0.0, 1.0, float("nan")], progress=False)
    assert history["leaf_norms/a"][1] == 50
    assert str(history).splitlines()[-1].split()[3:5] == ["2", "2"]
    assert history._latest()[1] == 2
    assert "2 skipped" in [line.get_label() for line in history.plot().axes[1].lines]
    assert "above skip_large_gradients's max_norm" in " ".join(str(ftrain.diagnose(step, state, 50.0)).split())
    assert "max_norm" not in str(ftrain.diagnose(step, state, 5.0))
    assert "too large" in step(state, 50.0)[1]._repr_html_()


def test_where_it_can_not_work_it_is_refused():
    with pytest.raises((TypeError, ValueError), match="skip_large_gradients"):
        make_train_step(gain, optim.chain(optim.clip_by_value(1.0), optim.skip_large_gradients(1.0), optim.sgd()))
    with pytest.raises((TypeError, ValueError), match="skip_large_gradients"):
        SKIPPING.update(ones("a"), SKIPPING.init(ones("a")), ones("a"))
    step = make_train_step(gain, SKIPPING)
    with pytest.raises(ValueError, match="can't tell skip_large_gradients's max_norm from a clip's"):
        step(step.init(ones("a", shape=())), 1.0, hyper={"max_norm": 2.0})
