"""What docs/migration.md says of torch.amp, TorchOpt and optax, checked against those libraries."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ftrain
from ftrain import make_train_step, optim, schedules

from ..cases import NAN, batchnorm_net, linear, squared
from .runs import Run, advance, assert_same_weights
from .test_scalers import SETTINGS, Plain, adamw

START = torch.tensor([1.0, -2.0, 0.5])
GRADS = torch.randn(5, 3, generator=torch.Generator().manual_seed(0))


def in_ftrain(spec, grads=GRADS, **options):
    step = make_train_step(linear, spec, **options)
    state = step.init({"w": START, "idle": START.clone()})
    for grad in grads:
        state, _ = step(state, {"w": grad})
    return state.params


def in_optax(transform):
    params = dict.fromkeys(("w", "idle"), START.numpy())
    opt_state = transform.init(params)
    for grad in GRADS.numpy():
        updates, opt_state = transform.update({"w": grad, "idle": 0 * grad}, opt_state, params)
        params = {name: value + np.asarray(updates[name]) for name, value in params.items()}
    return {name: torch.from_numpy(value) for name, value in params.items()}


def test_a_bad_batch_moves_torchs_scale_and_statistics_but_not_ftrains():
    model, x = batchnorm_net(), torch.full((3, 4), NAN)
    step = make_train_step(squared, optim.sgd(0.1), "fp16")
    state, _ = step(step.init(copy.deepcopy(model)), x)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(squared(model, x)).backward()
    scaler.step(torch.optim.SGD(model.parameters()))
    scaler.update()
    assert (scaler.get_scale(), model[1].num_batches_tracked) == (2**15, 1)
    assert (state.loss_scale, state.buffers["1.num_batches_tracked"]) == (2**16, 0)


def test_under_one_loss_torchs_optimizers_skip_one_by_one():
    params, grads = {name: nn.Parameter(torch.ones(())) for name in "ab"}, {"a": 1e35, "b": 1.0}
    optimizers = {name: torch.optim.SGD([param], 0.5) for name, param in params.items()}
    spec, state, loss_scale = ftrain.import_torch(params, optimizers, scaler := torch.amp.GradScaler("cpu"))
    assert make_train_step(linear, spec, loss_scale=loss_scale)(state, grads)[0].params == {"a": 1, "b": 1}
    scaler.scale(linear(params, grads)).backward()
    for optimizer in optimizers.values():
        scaler.step(optimizer)
    assert params == {"a": 1, "b": 0.5}


def test_keeping_every_leaf_in_float32_is_autocast_without_its_cache():
    def uncached(model, k):
        with torch.autocast("cpu", torch.float16, cache_enabled=False):
            return loss(model, k)

    run = Run(adamw, Plain, scaler=SETTINGS)
    run.precision, loss = ftrain.Policy(torch.float16, "*", emulate=False), run.loss
    step, state = run.imported()
    run.loss = uncached
    assert_same_weights(advance(step, state, range(14)), run.train(range(14)).model, 1e-6)


def test_the_forms_of_optax():
    optax = pytest.importorskip("optax")
    labels = {"w": "w", "idle": "idle"}
    for theirs, ours in [
        (optax.adam(0.1, 0.8, 0.9), optim.adam(0.1, (0.8, 0.9))),
        (optax.adamw(1.0), optim.adamw(1.0, weight_decay=1e-4)),
        (
            optax.adamw(0.1, weight_decay=1, mask={"w": False, "idle": True}),
            optim.adamw(0.1, weight_decay=1, no_decay="w"),
        ),
        (optax.sgd(0.1, 0.9, nesterov=True), optim.sgd(0.1, 0.9, nesterov=True)),
        (optax.rmsprop(0.1), optim.chain(optim.scale_by_rms(), optim.sgd(0.1))),
        (optax.adagrad(0.1), optim.adagrad(0.1, initial_accumulator_value=0.1)),
        (
            optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(), optax.scale_by_learning_rate(0.1)),
            optim.chain(optim.clip_by_global_norm(1.0), optim.scale_by_adam(), optim.sgd(0.1)),
        ),
        (
            optax.partition({"w": optax.sgd(0.1), "idle": optax.set_to_zero()}, labels),
            optim.partition({"w": ("w", optim.sgd(0.1)), "idle": ("idle", optim.frozen())}),
        ),
        (
            optax.sgd(optax.warmup_cosine_decay_schedule(0, 1.0, 2, 5, 0.1)),
            optim.sgd(schedules.warmup(schedules.cosine(1.0, 0.1, 3), 2)),
        ),
    ]:
        assert_close(in_ftrain(ours, unused="zero"), in_optax(theirs), rtol=0, atol=5e-5)
    assert in_optax(optax.adamw(1.0))["idle"][0] < 1 == in_ftrain(optim.adamw(1.0))["idle"][0]
    assert_close(in_optax(optax.masked(optax.sgd(0.1), {"w": False, "idle": True}))["w"], START + GRADS.sum(0))


def test_the_forms_of_torchopt():
    torchopt = pytest.importorskip("torchopt")

    def in_torchopt(transform, grads):
        params, opt_state = (START,), transform.init((START,))
        for grad in grads:
            updates, opt_state = transform.update((grad,), opt_state, params=params, inplace=False)
            params = torchopt.apply_updates(params, updates, inplace=False)
        return params[0]

    for name in ("sgd", "adam", "adamw", "rmsprop", "adagrad"):
        assert_close(in_ftrain(getattr(optim, name)(0.1))["w"], in_torchopt(getattr(torchopt, name)(0.1), GRADS))

    theirs = torchopt.chain(torchopt.clip_grad_norm(1.0), torchopt.sgd(1.0))
    ours = optim.chain(optim.clip_by_global_norm(1.0), optim.sgd(1.0))
    assert_close(in_ftrain(ours)["w"], in_torchopt(theirs, GRADS))
    size = torch.tensor(5.0, requires_grad=True)  # once it is clipped, a gradient's size has no effect
    assert torch.func.grad(lambda size: in_ftrain(ours, [size * torch.ones(3)])["w"].sum())(size).abs() < 1e-6
    assert torch.autograd.grad(in_torchopt(theirs, [size * torch.ones(3)]).sum(), size)[0].abs() > 0.1
