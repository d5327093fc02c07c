"""Standard recipes with several losses, each beside a plain torch loop from the same weights."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cosine_similarity, mse_loss
from torch.testing import assert_close

import ftrain
from ftrain import DynamicScale, Loss, make_train_step, optim, tree

from .gan import disc_loss, gan, gen_loss, generate, r1_penalty, sgds


def mlp(*sizes):
    return nn.Sequential(nn.Linear(*sizes[:2]), nn.Tanh(), nn.Linear(*sizes[1:]))


def descend(optimizer, loss, scaler=None):
    optimizer.zero_grad()
    if scaler:
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    else:
        loss.backward()
        optimizer.step()


def assert_same_model(state, twin, first, tolerance):
    assert_close(ftrain.write_back(state).state_dict(), twin.state_dict(), rtol=tolerance, atol=tolerance)
    for name, net in twin.items():
        assert max((a - b).abs().max() for a, b in zip(net.parameters(), first[name].parameters())) > 3 * tolerance


@pytest.mark.usefixtures("_uncompiled")
@pytest.mark.parametrize("options", [{}, {"donate": True}, {"jit": True}], ids=str)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 2e-3)])
def test_a_gan_with_a_shared_pass_and_lazy_r1(precision, tolerance, options):
    nets, batches, is_half = gan(), torch.randn(9, 16, 4), precision == "fp16"
    twin, first = copy.deepcopy(nets), copy.deepcopy(nets)
    optimizers = {name: torch.optim.Adam(twin[name].parameters(), 0.01, (0.5, 0.99), eps=1e-3) for name in twin}
    scalers = {name: torch.amp.GradScaler("cpu", 256.0, enabled=is_half) for name in ("disc", "gen")}
    for i, real in enumerate(batches):
        with torch.autocast("cpu", torch.float16, is_half):
            fake = generate(twin, real)
            loss = disc_loss(twin, fake.detach(), real)
        descend(optimizers["disc"], loss, scalers["disc"])
        if i % 4 == 0:
            descend(optimizers["disc"], r1_penalty(twin, None, real))
        with torch.autocast("cpu", torch.float16, is_half):
            loss = gen_loss(twin, fake, real)
        descend(optimizers["gen"], loss, scalers["gen"])

    losses = {"disc": disc_loss, "r1": Loss(r1_penalty, "disc", every=4, precision="fp32"), "gen": gen_loss}
    spec = optim.partition({name: (f"{name}.*", optim.adam(0.01, (0.5, 0.99), eps=1e-3)) for name in nets})
    scale = DynamicScale(256.0) if is_half else None
    step = make_train_step(losses, spec, precision, loss_scale=scale, shared=generate, **options)
    state = step.init(nets)
    for real in batches:
        state, _ = step(state, real)
    assert state.opt_state["disc"]["count"] == 12
    assert_same_model(state, twin, first, tolerance)


@pytest.mark.parametrize("owner", ["gen", "head"])
@pytest.mark.parametrize("order", [1, -1], ids=["generator first", "discriminator first"])
def test_vqgans_adaptive_weight(owner, order):
    def adaptive(nets, fake, real):
        last = nets["gen"][-1].weight if owner == "gen" else nets["disc"][0].weight
        terms = mse_loss(nets["disc"](fake), real[:, :1]), gen_loss(nets, fake, real)
        a, b = (torch.autograd.grad(term, last, retain_graph=True)[0].norm() for term in terms)
        return terms[0] + (a / b).detach() * terms[1]

    nets, batches = gan(), torch.randn(3, 16, 4)
    twin, first = copy.deepcopy(nets), copy.deepcopy(nets)
    losses = dict([("gen", adaptive), ("disc", disc_loss)][::order])
    step = make_train_step(losses, sgds("gen", "disc"), shared=generate)
    state = step.init(nets)
    for real in batches:
        state, _ = step(state, real)
        fake = generate(twin, real)
        for name, loss in losses.items():
            value = loss(twin, fake if name == "gen" else fake.detach(), real)
            descend(torch.optim.SGD(twin[name].parameters(), 0.1), value)
    assert_same_model(state, twin, first, 1e-5)


def test_gradnorm():
    def task_losses(nets, x):
        return torch.stack([(nets["net"](x) - target).square().mean() for target in (1.0, -3.0)])

    def balance(nets, x):
        weighted = nets["weights"].weight[0] * task_losses(nets, x)
        slopes = [torch.autograd.grad(term, nets["net"][0].weight, create_graph=True)[0] for term in weighted]
        norms = torch.stack([slope.norm() for slope in slopes])
        return (norms - norms.mean().detach()).abs().sum()

    losses = {"weights": balance, "net": lambda nets, x: (nets["weights"].weight[0] * task_losses(nets, x)).sum()}
    nets = nn.ModuleDict({"net": mlp(3, 4, 1), "weights": nn.Linear(2, 1, bias=False)})
    twin, first, step = copy.deepcopy(nets), copy.deepcopy(nets), make_train_step(losses, sgds("weights", "net"))
    state = step.init(nets)
    for x in torch.randn(4, 8, 3):
        state, _ = step(state, x)
        for name, loss in losses.items():
            descend(torch.optim.SGD(twin[name].parameters(), 0.1), loss(twin, x))
    assert_same_model(state, twin, first, 1e-5)


def policy(nets, x, noise):
    mean, log_std = nets["actor"](x).chunk(2, -1)
    action = (mean + log_std.exp() * noise).tanh()
    return action, (-noise.square() / 2 - log_std - (1 - action.square() + 1e-6).log()).sum(-1, keepdim=True)


def q_values(critics, x, action):
    return torch.stack([critic(torch.cat([x, action], -1)) for critic in critics])


def critic_loss(nets, x, action, *, reward, noise):
    with torch.no_grad():
        after, log_p = policy(nets, x.flip(0), noise)
        value = q_values(nets["targets"], x.flip(0), after).amin(0) - nets["alpha"].weight.exp() * log_p
    return (q_values(nets["critics"], x, action) - reward - 0.99 * value).square().mean()


def actor_loss(nets, x, action, *, reward, noise):
    action, log_p = policy(nets, x, noise)
    return (nets["alpha"].weight.exp() * log_p - q_values(nets["critics"], x, action).amin(0)).mean()


def alpha_loss(nets, x, action, *, reward, noise):
    return -(nets["alpha"].weight * (policy(nets, x, noise)[1] - 2)).mean()


@pytest.mark.usefixtures("_uncompiled")
@pytest.mark.parametrize("options", [{}, {"donate": True}, {"jit": True, "donate": True}], ids=str)
def test_sac_with_its_actions(options):
    critics = nn.ModuleList([mlp(5, 8, 1), mlp(5, 8, 1)])
    nets = nn.ModuleDict({"actor": mlp(3, 8, 4), "critics": critics, "alpha": nn.Linear(1, 1, bias=False)})
    nets["targets"] = copy.deepcopy(critics).requires_grad_(False)
    twin, first = copy.deepcopy(nets), copy.deepcopy(nets)
    losses = {"critics": critic_loss, "actor": actor_loss, "alpha": alpha_loss}
    optimizers = {name: torch.optim.Adam(twin[name].parameters(), 0.01, eps=1e-4) for name in losses}
    parts = {name: (f"{name}.*", optim.adam(0.01, eps=1e-4)) for name in losses}
    spec = optim.partition(parts | {"targets": ("targets.*", optim.polyak("critics", 0.1))})
    step = make_train_step(losses, spec, **options)
    state = step.init(nets)
    for x in torch.randn(10, 6, 3):
        batch = {"reward": torch.randn(6, 1), "noise": torch.randn(6, 2)}
        action, _ = step.apply(state, policy, x, noise=batch["noise"])
        state, _ = step(state, x, action, **batch)
        with torch.no_grad():
            expected, _ = policy(twin, x, batch["noise"])
        assert_close(action, expected)
        for name, loss in losses.items():
            descend(optimizers[name], loss(twin, x, expected, **batch))
        for target, source in zip(twin["targets"].parameters(), twin["critics"].parameters()):
            target.data.lerp_(source.data, 0.1)
    assert_same_model(state, twin, first, 1e-5)


def test_pcgrad():
    def surgery(a, b):
        dot, squares = (sum((x * y).sum() for x, y in zip(*pair)) for pair in ((a, b), (b, b)))
        return [x - dot.clamp(max=0) / squares * y for x, y in zip(a, b)]

    def combined(a, b):
        return [x + y for x, y in zip(surgery(a, b), surgery(b, a))]

    def loss(nets, x, task):
        return (nets["heads"][task](nets["gen"](x)) - (-1) ** task).square().mean()

    nets = nn.ModuleDict({"gen": gan()["gen"], "heads": nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)])})
    nets["heads"][1].load_state_dict(nets["heads"][0].state_dict())  # so that the tasks conflict
    twin, first, step = copy.deepcopy(nets), copy.deepcopy(nets), make_train_step(loss, optim.sgd(0.1, 0.5))
    state, optimizer = step.init(nets), torch.optim.SGD(twin.parameters(), 0.1, 0.5)
    for x in 3 + torch.randn(4, 8, 3):
        (value, a), (_, b) = (step.value_and_grad(state, x, task=task, dense=True) for task in (0, 1))
        state, info = step.update(state, dict(zip(a, combined(tree.leaves(a), tree.leaves(b)))), value=value)
        params, features = list(twin.parameters()), twin["gen"](x)
        terms = [(twin["heads"][task](features) - (-1) ** task).square().mean() for task in (0, 1)]
        grads = [torch.autograd.grad(term, params, retain_graph=True, materialize_grads=True) for term in terms]
        for param, grad in zip(params, combined(*grads)):
            param.grad = grad
        optimizer.step()
        assert_close(info.loss, terms[0])
    assert_same_model(state, twin, first, 1e-5)


def test_byol():
    def loss(nets, a, b):
        prediction = nets["student"]["predictor"](nets["student"]["encoder"](a))
        return -cosine_similarity(prediction, nets["teacher"](b).detach()).mean()

    encoder = gan()["gen"]
    encoder[1].bias.requires_grad_(False)
    student = nn.ModuleDict({"encoder": encoder, "predictor": mlp(4, 8, 4)})
    nets = nn.ModuleDict({"student": student, "teacher": copy.deepcopy(encoder).requires_grad_(False)})
    twin, first = copy.deepcopy(nets), copy.deepcopy(nets)
    follow = optim.polyak("student.encoder.*", tau=0.2)
    step = make_train_step(loss, optim.partition({"s": ("student.*", optim.sgd(0.1, 0.9)), "t": ("teacher.*", follow)}))
    state, optimizer = step.init(nets), torch.optim.SGD(twin["student"].parameters(), 0.1, 0.9)
    for a, b in torch.randn(5, 2, 8, 3):
        state, _ = step(state, a, b)
        descend(optimizer, loss(twin, a, b))
        for target, source in zip(twin["teacher"].parameters(), twin["student"]["encoder"].parameters()):
            target.data.lerp_(source.data, 0.2)
    assert_same_model(state, twin, first, 1e-5)
