"""Random nestings of stages and wrappers in partitions, under toggles, skips, `hyper=` and resumes, against torch."""

import random

import pytest
import torch
from torch.testing import assert_close

import ftrain
from ftrain import make_train_step, optim, schedules

from ..cases import NAN

SHAPES = {"a": (3, 4), "b": (4,), "c": (2, 3), "d": ()}
FACTORS = {"b": 0.5, "c": 2.0}
OPTIMIZERS = [
    (optim.sgd, torch.optim.SGD, {"momentum": 0.5, "dampening": 0.2, "weight_decay": 0.1}),
    (optim.adamw, torch.optim.AdamW, {"amsgrad": True}),
    (optim.adafactor, torch.optim.Adafactor, {}),
    (None, torch.optim.Adamax, {"weight_decay": 0.1}),
]
LAYERS = {
    "layerwise": lambda spec: optim.layerwise(spec, FACTORS),
    "value": lambda spec: optim.chain(optim.clip_by_value(0.8), spec),
    "norm": lambda spec: optim.chain(optim.clip_by_global_norm(1.5), spec),
    "decay": lambda spec: optim.chain(optim.add_decayed_weights(0.3, no_decay="b"), spec),
    "lookahead": lambda spec: optim.lookahead(spec, 2, 0.4),
    "bounds": lambda spec: optim.chain(spec, optim.clip_weights(-1, 1)),
    "ema": lambda spec: optim.ema(spec, 0.7),
}


def loss(params, i, reached):
    total = sum((params[name] * k + i).sin().sum() for k, name in enumerate(SHAPES, 1) if name in reached)
    return total + 0.1 * total**2


def clipped(grads, most):
    norm = sum(grad.square().sum() for grad in grads.values()) ** 0.5
    return {name: grad * min(1, most / (norm + 1e-6)) for name, grad in grads.items()}


class Twin:
    """A random partition: its spec, and the same by hand around torch.optim. `layers` go from the inside out."""

    def __init__(self, rng, params):
        rule, cls, options = rng.choice(OPTIMIZERS)
        self.params, self.count, self.lr = params, 0, schedules.cosine(0.1, 0.01, 8)
        self.layers = rng.sample([name for name in LAYERS if rule or name != "layerwise"], 4)
        self.spec = rule(self.lr, **options) if rule else optim.from_torch(cls, lr=self.lr, **options)
        for layer in self.layers:
            self.spec = LAYERS[layer](self.spec)
        self.optimizer = cls([{"params": [param]} for param in params.values()], **options)
        self.slow, self.average = ({name: p.detach().clone() for name, p in params.items()} for _ in range(2))

    @torch.no_grad()
    def step(self, grads, lr=None):
        grads = {name: grads[name] for name in self.params if name in grads}
        for layer in reversed(self.layers):
            if layer == "value":
                grads = {name: grad.clamp(-0.8, 0.8) for name, grad in grads.items()}
            elif layer == "norm":
                grads = clipped(grads, 1.5)
            elif layer == "decay":
                grads = {name: grad + 0.3 * (name != "b") * self.params[name] for name, grad in grads.items()}
        for (name, param), group in zip(self.params.items(), self.optimizer.param_groups):
            factor = FACTORS.get(name, 1) if "layerwise" in self.layers else 1
            group["lr"], param.grad = (lr or float(self.lr(self.count))) * factor, grads.get(name)
        self.optimizer.step()
        self.count += 1
        for name, param in self.params.items():
            for layer in self.layers:
                if layer == "bounds":
                    param.clamp_(-1, 1)
                elif layer == "lookahead" and self.count % 2 == 0:
                    param.copy_(self.slow[name].lerp_(param, 0.4))
            self.average[name].lerp_(param, 0.3)


@pytest.mark.parametrize("seed", range(12))
def test_overlapping_partitions_match_a_plain_loop(seed, tmp_path):
    rng = random.Random(seed)
    params = {name: torch.randn(shape, dtype=torch.float64, requires_grad=True) for name, shape in SHAPES.items()}
    twins = {part: Twin(rng, {name: params[name] for name in part}) for part in ("ab", "bcd")}
    parts = optim.partition({part: (list(part), twin.spec) for part, twin in twins.items()}, overlap=True)
    step = make_train_step(loss, optim.chain(optim.clip_by_global_norm(3.0), parts), loss_scale=8.0, donate=seed > 5)
    state = step.init(params)
    for i in range(10):
        reached, lr = {rng.choice("ab"), rng.choice("cd"), rng.choice("abcd")}, rng.choice([None, 0.03])
        on = {part: rng.random() < 0.75 for part in twins}
        active = {part: rng.choice([flag, torch.tensor(flag)]) for part, flag in on.items()}
        state, _ = step(state, NAN if i % 4 == 2 else i, reached, active=active, hyper=lr and {"bcd": {"lr": lr}})
        if i == 4:
            ftrain.save(tmp_path / "run", state)
            state = ftrain.load(tmp_path / "run", like=step.init(params))
        if i % 4 != 2 and (names := sorted(reached & {name for part in twins if on[part] for name in part})):
            grads = torch.autograd.grad(loss(params, i, reached), [params[name] for name in names])
            for part in filter(on.get, twins):
                twins[part].step(clipped(dict(zip(names, grads)), 3.0), lr if part == "bcd" else None)
        assert_close(state.params, params, rtol=0, atol=1e-9)
    for part, twin in twins.items():
        if "ema" in twin.layers:
            assert_close(state.opt_state[part]["ema.average"], twin.average, rtol=0, atol=1e-9)
