"""What the conformance table doesn't show of the optimizers beyond torch.optim."""

import copy
import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import ftrain
from ftrain import make_train_step, optim, schedules, tree

from ..cases import assert_identical, linear, squared, step_on
from .rows_modern import SCHEDULE_FREE, published_soap

NAMES = ["adabelief", "ademamix", "lamb", "lion", "prodigy", "schedule_free_adamw", "soap"]
MODERN = [optim.lars(0.1), *(getattr(optim, name)() for name in NAMES)]
each_modern = pytest.mark.parametrize("spec", MODERN, ids=lambda spec: type(spec).__name__)


def bowl(params, target=1.0):
    return sum((leaf - target).abs().square().sum() for leaf in params.values())


def train(spec, params, steps, loss=bowl):
    step = make_train_step(loss, spec)
    state = step.init(params)
    for _ in range(steps):
        state, info = step(state)
        assert info.applied
    return state


@each_modern
def test_zero_gradients_and_odd_leaves_stay_finite(spec):
    params = {"zero": torch.zeros(3, 2), "empty": torch.ones(0, 3), "z": torch.randn(2, 3, dtype=torch.complex64)}
    step = make_train_step(lambda p, gain: gain * bowl(p), spec)
    state = step.init(params)
    for gain in (0.0, 0.0, 1.0, 1.0, 1.0):
        state, info = step(state, gain)
        assert info.applied
        assert all(leaf.isfinite().all() for leaf in tree.leaves(state))
    assert (state.params["zero"] > 0).all()
    assert state.params["z"].is_complex()


@each_modern
def test_weights_replaced_before_the_first_step_are_the_origin(spec):
    step, params = make_train_step(bowl, spec), {"w": torch.randn(3, 3)}
    state = step.init({"w": torch.full((3, 3), 9.0)}).replace(params=params)
    for _ in range(4):
        state, _ = step(state)
    assert_identical(state.params, train(spec, params, 4).params)


@each_modern
def test_vmap_gives_each_member_its_own_run(spec):
    step, start = make_train_step(bowl, spec), torch.randn(2, 3, 3, dtype=torch.float64)
    targets = torch.randn(12 if isinstance(spec, optim.soap) else 3, 3, 3, dtype=torch.float64)  # past a refresh

    def run(weights):
        state = step.init({"w": weights}, seed=0)
        for target in targets:
            state, _ = step(state, target)
        return state.params["w"]

    assert_close(torch.func.vmap(run)(start), torch.stack(list(map(run, start))))


@pytest.mark.parametrize("name", ["lion", "adabelief", "ademamix", "lamb", "lars", "schedule_free_adamw", "prodigy"])
def test_a_meta_gradient_matches_finite_differences(name):
    spec = optim.prodigy(d0=0.01) if name == "prodigy" else getattr(optim, name)(0.1)
    step, start = make_train_step(bowl, spec), torch.randn(2, 2, dtype=torch.float64)

    def outer(weights):
        state = step.init({"w": weights, "still": torch.ones(2, dtype=torch.float64)}, seed=0)
        for target in (1.0, -0.3, 1.0):
            state, _ = step(state, target)
        return state.params["w"].sin().sum()

    nudge = 1e-6 * torch.randn_like(start)
    expected = (outer(start + nudge) - outer(start - nudge)) / 2
    assert_close((torch.func.grad(outer)(start) * nudge).sum(), expected, rtol=1e-5, atol=0)


def test_soap_refuses_to_be_differentiated():
    with pytest.raises(RuntimeError, match="soap can't be differentiated"):
        torch.func.grad(lambda w: train(optim.soap(), {"w": w}, 1).params["w"].sum())(torch.ones(2, 2))


@pytest.mark.parametrize(
    ("spec", "package", "cls"),
    [(optim.prodigy, "prodigyopt", "Prodigy"), (optim.schedule_free_adamw, "schedulefree", "AdamWScheduleFree")],
)
def test_the_defaults_are_the_packages(spec, package, cls):
    theirs = inspect.signature(getattr(__import__(package), cls)).parameters
    ours = {name: value for name, value in vars(spec()).items() if name != "no_decay" and not name.startswith("_")}
    assert ours == {name: theirs[name].default for name in ours}


@pytest.mark.parametrize("path", ["reference", "packed"])
def test_the_averaged_weights_are_those_of_schedulefrees_eval_mode(path):
    from schedulefree import AdamWScheduleFree

    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)).double()
    twin = copy.deepcopy(model)
    optimizer = AdamWScheduleFree(twin.parameters(), **SCHEDULE_FREE)
    step = step_on(path, squared, optim.schedule_free_adamw(**SCHEDULE_FREE), donate=True)
    state = step.init(model)
    for batch in torch.randn(12, 8, 4, dtype=torch.float64):
        with ftrain.bind(state, averaged=True) as bound:
            assert_close(bound.state_dict(), twin.state_dict(), rtol=0, atol=1e-12)
        state, _ = step(state, batch)
        optimizer.train()
        optimizer.zero_grad()
        squared(twin, batch).backward()
        optimizer.step()
        optimizer.eval()
    assert (state.params["0.weight"] - twin[0].weight).abs().max() > 1e-3
    assert_close(ftrain.write_back(state, averaged=True).state_dict(), twin.state_dict(), rtol=0, atol=1e-12)


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from([0.0, 0.1, 0.5]), st.floats(0.1, 0.99)), min_size=1, max_size=5))
def test_schedule_frees_average_is_the_weighted_mean_of_z_whatever_hyper_does(history):
    step = make_train_step(bowl, optim.schedule_free_adamw())
    state = step.init({"w": torch.tensor([3.0, -2.0], dtype=torch.float64)})
    mean, total, peak = state.params["w"], 0.0, 0.0
    for lr, beta1 in history:
        state, _ = step(state, hyper={"lr": lr, "betas": (beta1, 0.9)})
        z, peak = state.opt_state["default"]["z"]["w"], max(peak, lr)
        mean, total = mean.lerp(z, peak**2 / (total + peak**2 or 1)), total + peak**2
        with ftrain.bind(state, averaged=True) as averaged:
            assert_close(averaged["w"], mean)
        assert_close(state.params["w"], beta1 * mean + (1 - beta1) * z)


def test_prodigy_follows_the_package_in_float32_through_a_warm_up_from_zero():
    from prodigyopt import Prodigy

    options = {"use_bias_correction": True, "safeguard_warmup": True}
    lr = schedules.warmup(schedules.constant(1.0), 5)
    twin = torch.randn(4, 4).requires_grad_()
    state = train(optim.prodigy(lr, **options), {"w": twin.detach()}, 60)
    optimizer = Prodigy([twin], **options)
    for count in range(60):
        optimizer.param_groups[0]["lr"] = min(count / 5, 1)
        optimizer.zero_grad()
        bowl({"w": twin}).backward()
        optimizer.step()
    assert optimizer.param_groups[0]["d"] > 1e-4
    assert state.opt_state["default"]["d"].item() == pytest.approx(optimizer.param_groups[0]["d"], rel=0.02)
    assert_close(state.params["w"], twin, rtol=0, atol=0.02)


def test_soap_rotates_vectors_as_the_package_does():
    options = {"lr": 0.1, "eps": 1e-3, "precondition_1d": True, "precondition_frequency": 4, "max_precond_dim": 2}
    twins = {"rotated": torch.randn(2).double().requires_grad_(), "long": torch.randn(3).double().requires_grad_()}
    step, optimizer = make_train_step(linear, optim.soap(**options)), published_soap(twins, **options)
    state = step.init(twins)
    for _ in range(14):
        for twin in twins.values():
            twin.grad = torch.randn_like(twin)
        state, _ = step(state, {name: twin.grad for name, twin in twins.items()})
        optimizer.step()
    assert list(state.opt_state["default"]["basis0"]) == ["rotated"]
    assert_close(state.params, twins, rtol=0, atol=1e-5)


def test_soap_solves_a_rotated_ill_conditioned_problem_that_adamw_does_not():
    mix = torch.linalg.qr(torch.randn(8, 8)).Q * torch.logspace(0, -2, 8) @ torch.linalg.qr(torch.randn(8, 8)).Q
    start, lr = {"w": torch.randn(8, 12)}, schedules.linear(0.1, 0.0, 100)
    loss = lambda params: (mix @ params["w"]).square().sum()
    soap, adamw = (loss(train(spec(lr, (0.9, 0.95)), start, 100, loss).params) for spec in (optim.soap, optim.adamw))
    assert soap < adamw / 3


def test_lamb_steps_by_a_share_of_each_norm_but_for_no_trust():
    params = {"w": torch.tensor([3.0, 4.0]), "bias": torch.tensor([3.0, 4.0]), "zero": torch.zeros(2)}
    state = train(optim.lamb(0.1, eps=0, weight_decay=0, no_trust="bias"), params, 1)
    expected = {"w": params["w"] - 0.5 / 2**0.5, "bias": params["bias"] - 0.1, "zero": torch.full((2,), 0.1)}
    assert_close(state.params, expected)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (optim.soap(max_precond_dim=2), optim.soap()),
        tuple(optim.chain(optim.clip_by_leaf_norm(9.0), optim.sgd(0.1, momentum)) for momentum in (0.0, 0.9)),
    ],
)
def test_whole_leaf_rules_with_other_slots_refuse_a_state_and_start_afresh_from_it(old, new):
    state, step = train(old, {"w": torch.randn(3, 3)}, 2), make_train_step(bowl, new)
    with pytest.raises(ValueError, match="init"):
        step(state)
    assert_identical(step(step(step.init(state))[0])[0].params, train(new, state.params, 2).params)


def test_schedule_free_shares_no_leaf_with_another_optimizer():
    spec = optim.partition({"a": ("w", optim.sgd()), "b": ("*", optim.schedule_free_adamw())}, overlap=True)
    with pytest.raises(ValueError, match="Partition 'a', which also takes 'w', can't be combined with schedule_free"):
        train(spec, {"w": torch.ones(2)}, 0)
