"""ema, lookahead, layerwise and clip_weights."""

import copy

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import ftrain
from ftrain import make_train_step, optim

from ..cases import NAN, batchnorm_net, linear, ones, squared, step_on

ON_W = {"w": torch.ones(2, 2)}


def averaged(state):
    with ftrain.bind(state, averaged=True) as params:
        return params


def full(**values):
    return {name: torch.full((2, 2), value) for name, value in values.items()}


@pytest.mark.parametrize(
    ("path", "inner"),
    [
        ("reference", optim.adam(0.05)),
        ("packed", optim.adam(0.05)),
        ("packed", optim.from_torch(torch.optim.Adam, lr=0.05)),
    ],
    ids=["reference", "packed", "from_torch"],
)
def test_ema_is_torchs_averaged_model_and_leaves_out_skips(path, inner):
    model = batchnorm_net()
    model[3].bias.requires_grad_(False)
    twin = copy.deepcopy(model)
    optimizer, average = (
        torch.optim.Adam(twin.parameters(), 0.05),
        AveragedModel(twin, None, None, get_ema_multi_avg_fn(0.8)),
    )
    average.update_parameters(twin)
    step = step_on(path, squared, optim.ema(inner, 0.8), donate=True)
    state = step.init(model)
    for batch in torch.randn(6, 8, 4):
        state, _ = step(state, batch)
        state, info = step(state, batch * NAN)
        assert info.found_inf
        optimizer.zero_grad()
        squared(twin, batch).backward()
        optimizer.step()
        average.update_parameters(twin)
    with ftrain.bind(state, averaged=True) as bound:
        assert_close(bound.state_dict(), average.module.state_dict())
    assert_close(ftrain.write_back(state, averaged=True).state_dict(), average.module.state_dict())
    assert_close(ftrain.write_back(state).state_dict(), twin.state_dict())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_ema_keeps_steps_that_half_precision_would_lose(precision):
    step = make_train_step(linear, optim.ema(optim.sgd(0.125), 0.999), precision, loss_scale=8.0)
    state, _ = step(step.init(ones("w")), ON_W)
    assert_close(averaged(state), full(w=1 - 0.000125), rtol=0, atol=1e-7)


def test_ema_follows_its_partition_and_its_schedule():
    decay = lambda count: count / (count + 1)  # the plain mean
    spec = optim.partition({"a": (["w", "late"], optim.ema(optim.sgd(1.0), decay)), "b": ("b", optim.sgd(1.0))})
    step = make_train_step(linear, spec)
    state, _ = step(step.init(ones("w", "late", "b")), ones("w", "b"))
    state, _ = step(state, ones("w", "b"), active="b")
    state, _ = step(state, ones("w", "late"))
    state, _ = step(state, ones("w"))
    assert_close(averaged(state), full(w=(0 - 1 - 2) / 3, late=(1 + 0 + 0) / 3, b=-1.0))


@pytest.mark.parametrize(
    "spec",
    [
        optim.chain(optim.ema(optim.sgd(4.0), 0.5), optim.clip_weights(-1, 1)),
        optim.lookahead(optim.ema(optim.sgd(4.0), 0.5), k=1, alpha=0.5),
    ],
)
def test_ema_is_of_the_final_weights_wherever_it_is_nested(spec):
    step = make_train_step(linear, spec)
    state, _ = step(step.init(ones("w")), ON_W)
    assert_close((state.params, averaged(state)), (full(w=-1.0), full(w=0.0)))


def test_ema_can_start_in_mid_run_and_outlast_its_optimizer():
    plain, first, second = (
        make_train_step(linear, spec)
        for spec in (optim.sgd(1.0), optim.ema(optim.sgd(1.0), 0.5), optim.ema(optim.lion()))
    )
    state = first.init(plain(plain.init(ones("w")), ON_W)[0])
    assert_close(averaged(state), full(w=0.0))
    assert_close(averaged(second.init(first(state, ON_W)[0])), full(w=-0.5))


def test_averaged_needs_an_average():
    with pytest.raises(ValueError, match=r"keeps no average.*optim\.ema"):
        averaged(make_train_step(linear, optim.lookahead(optim.adam())).init(ones("w")))


@pytest.mark.parametrize("inner", [optim.sgd(1.0), optim.from_torch(torch.optim.SGD, lr=1.0)], ids=["fused", "whole"])
def test_lookahead_counts_only_applied_updates(inner):
    step = make_train_step(linear, optim.lookahead(inner, k=2, alpha=0.25))
    state, seen = step.init(ones("w")), []
    for gain in (1, NAN, 1, NAN, 1, 1):
        state, _ = step(state, {"w": gain * torch.ones(2, 2)})
        seen.append(state.params["w"][0, 0].item())
    assert seen == [0, 0, 0.5, 0.5, -0.5, 0]


def test_layerwise_factors_multiply_with_each_other_and_with_hyper():
    by_depth = lambda path, leaf: 0.5 ** int(path[1])
    step = make_train_step(linear, optim.layerwise(optim.layerwise(optim.sgd(9.0), by_depth), {"h0": 0, "h2": 3}))
    state, info = step(step.init(ones("h0", "h1", "h2")), ones("h0", "h1", "h2"), hyper={"lr": 2.0})
    assert_close(state.params, full(h0=1.0, h1=0.0, h2=-0.5))
    assert info.lr == 2


def test_layerwise_asks_only_about_the_leaves_of_its_own_partition():
    layers = optim.layerwise(optim.sgd(1.0), lambda path, leaf: 0.5 ** int(path.removeprefix("h")))
    step = make_train_step(linear, optim.partition({"top": ("top", optim.sgd(0.25)), "layers": (..., layers)}))
    state, _ = step(step.init(ones("top", "h0", "h1")), ones("top", "h0", "h1"))
    assert_close(state.params, full(top=0.75, h0=0.0, h1=0.5))


@pytest.mark.parametrize(
    ("factors", "message"),
    [
        ({"haed.*": 2}, r"'haed\.\*' takes none of"),
        ({"*": 1, "w": 2}, "'w' has no effect"),
        (lambda path, leaf: None, "factor for 'w' must be a finite number"),
    ],
)
def test_layerwise_refuses_at_init_what_it_could_not_know_before(factors, message):
    with pytest.raises(ValueError, match=message):
        make_train_step(linear, optim.layerwise(optim.sgd(), factors)).init(ones("w"))


@pytest.mark.parametrize("path", ["reference", "packed"])
def test_the_next_fp16_forward_sees_clipped_weights_and_only_the_critic_is_clipped(path):
    critic = optim.chain(optim.sgd(0.25), optim.clip_weights(-0.5, 0.5))
    spec = optim.partition({"critic": (["w", "unreached"], critic), "gen": ("gen", optim.sgd(0.25))})
    step = step_on(path, linear, spec, "fp16", loss_scale=8.0, donate=True)
    state, _ = step(step.init(ones("w", "unreached", "gen")), {"w": NAN})
    assert_close(state.params, ones("w", "unreached", "gen"))
    state, _ = step(state, ones("w", "gen"))
    state, info = step(state, ON_W, hyper={"low": 0.375})
    assert info.loss == 4 * 0.5
    assert_close(state.params, full(w=0.375, unreached=0.5, gen=0.75))


def test_hyper_refuses_a_name_that_a_wrapper_shares_with_its_optimizer():
    step = make_train_step(linear, optim.lookahead(optim.ademamix()))
    with pytest.raises(ValueError, match="can't tell lookahead's alpha from ademamix's"):
        step(step.init(ones("w")), ON_W, hyper={"alpha": 0.5})
