"""A chain that can't be right, or a hyperparameter out of range, is refused when it is built."""

import dataclasses
import math

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR

from ftrain import make_train_step, optim, schedules
from ftrain.optim import adam, chain, clip_by_global_norm, clip_weights, ema, frozen, layerwise, lookahead, sam, sgd

from ..cases import NAN, each, linear, ones
from .test_modern import MODERN

AFTER = "comes after the stage that moves the weights"
WRONG = [
    (lambda: chain(adam(), sgd()), f"sgd {AFTER}"),
    (lambda: chain(chain(clip_by_global_norm(1), adam()), ema(sgd())), f"ema {AFTER}"),
    (lambda: chain(each("ab", adam()), sgd()), AFTER),
    (lambda: chain(adam(), each("ab", sgd())), AFTER),
    (lambda: chain(adam(), clip_by_global_norm(1)), f"clip_by_global_norm {AFTER}"),
    (lambda: chain(clip_weights(-1, 1), adam()), "clip_weights amends the weights.*after the optimizer"),
    (lambda: chain(clip_by_global_norm(1), clip_weights(-1, 1), adam()), "Put it after the optimizer"),
    (lambda: chain(frozen(), adam()), "Nothing can follow frozen"),
    (lambda: chain(clip_by_global_norm(1), optim.polyak("q")), "takes no gradients"),
    (chain, "at least one"),
    (lambda: chain(adam), r"Call it: optim\.adam\("),
    (lambda: chain(torch.optim.Adam), "from_torch"),
    (lambda: chain(optim.schedule_free_adamw(), clip_weights(-1, 1)), "clip_weights can't be combined"),
    (lambda: lookahead(optim.schedule_free_adamw()), "lookahead can't be combined"),
    (lambda: ema(clip_by_global_norm(1)), "ema wraps an optimizer"),
    (lambda: ema(0.999), "first argument of ema"),
    (lambda: ema(lookahead(ema(adam()))), "ema is applied twice"),
    (lambda: sam(each("ab", sam(adam()))), "sam is applied twice"),
    (lambda: sam(optim.from_torch(torch.optim.LBFGS)), "can't wrap L-BFGS"),
    (lambda: layerwise(optim.prodigy(), {"a": 2}), "prodigy has no learning rate for each leaf"),
    (lambda: layerwise(adam(), {"a": -1}), "factor for 'a'"),
    (lambda: layerwise(adam(), 0.9), "layerwise takes"),
    (lambda: optim.partition({"a": ("a", adam()), "b": ("b", optim.polyak("c"))}), "'c'"),
    (lambda: make_train_step(linear, optim.polyak("q")), "partition"),
    (lambda: make_train_step(linear, clip_weights(-1, 1)), "optimizer"),
    (lambda: clip_weights(1, -1), "low <= high"),
    (lambda: optim.polyak(0.005), "name of the partition"),
    (lambda: lookahead(adam(), k=0), "k must be a whole number, at least 1"),
    (lambda: ema(adam(), 1.5), r"ema's decay must be in \[0, 1\], not 1\.5"),
    (lambda: adam(1e-3, (0.9, 0.99), 1e-8, 0.1, "*.bias"), "adam's amsgrad must be True or False"),
    (lambda: optim.lion(betas=(0.9, 1)), r"lion's betas must be in \[0, 1\), not 1"),
    (lambda: optim.ademamix(betas=(0.9, 0.999)), "tuple of 3"),
    (lambda: optim.ademamix(slow_warmup_steps=-1), "whole number"),
    (lambda: optim.schedule_free_adamw(betas=(0, 0.999)), r"in \(0, 1\)"),
    (lambda: optim.schedule_free_adamw(warmup_steps=0.1), "whole number"),
    (lambda: optim.prodigy(d0=0), "d0 must be"),
    (lambda: optim.prodigy(growth_rate=0.5), "growth_rate"),
    (lambda: optim.soap(precondition_frequency=0), "whole number"),
    (lambda: optim.soap(shampoo_beta=-1), "shampoo_beta"),
    (lambda: optim.lamb(trust_coefficient=0), "positive"),
    (lambda: optim.lars(0.1, no_trust=3), "selector of no_trust"),
    (lambda: sam(sgd(maximize=True)), "sam can't wrap maximize=True"),
    (lambda: sam(optim.from_torch(torch.optim.SGD, maximize=True)), "Negate the loss"),
    (lambda: layerwise(adam(), {0: 2}), "selector of layerwise"),
    (lambda: adam(nn.Linear(2, 2).parameters(), lr=0.1), "adam takes no parameters"),
    (lambda: sgd([{"params": []}], lr=0.1), "For parameter groups"),
    (lambda: adam(nn.Linear(2, 2)), r"init\(model\)"),
    (lambda: adam(schedules.cosine), "not the class cosine"),
    (lambda: adam(schedules.reduce_on_plateau(0.1)), "plateau.lr"),
    (lambda: adam(StepLR(torch.optim.SGD([torch.ones(2)]), 2)), "not torch's StepLR. Use its counterpart"),
]


@pytest.mark.parametrize(("build", "message"), WRONG, ids=[message[:40] for _, message in WRONG])
def test_it_is_refused_with_its_cause(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


SPECS = [*MODERN, ema(sgd()), lookahead(sgd()), sam(sgd())]


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: type(spec).__name__)
def test_no_hyperparameter_takes_nonsense_when_built_in_hyper_or_from_a_schedule(spec):
    step = make_train_step(linear, spec)
    state = step.init(ones("w"))
    for name, declared in spec._hyperparameters.items():
        for bad in (-0.1, NAN, -math.inf, "0.1", None, True, torch.ones(2)):
            value, schedule = bad, lambda count, bad=bad: bad
            if declared.length:
                value, schedule = (*declared.value[1:], value), (*declared.value[1:], schedule)
            with pytest.raises((TypeError, ValueError), match=name):
                dataclasses.replace(spec, **{name: value})
            for override in (value, schedule):
                with pytest.raises((TypeError, ValueError), match=name):
                    step(state, ones("w"), hyper={name: override})


class Capped(torch.optim.SGD):
    """It keeps `gain` in an attribute, and `cap` in its group."""

    def __init__(self, params, gain=1.0, cap=None):
        super().__init__(params, lr=1.0)
        self.gain, self.param_groups[0]["cap"] = gain, cap

    def step(self):
        for param in self.param_groups[0]["params"]:
            param.grad = self.gain * param.grad.clamp(max=self.param_groups[0]["cap"])
        super().step()


def test_from_torch_follows_a_schedule_or_refuses_it():
    with pytest.raises(ValueError, match="Capped doesn't keep 'gain' in its parameter group"):
        optim.from_torch(Capped, gain=lambda count: 1 / (1 + count))
    step = make_train_step(linear, optim.from_torch(Capped, cap=schedules.linear(0.5, 0.25, 1)))
    state, _ = step(step(step.init(ones("w")), ones("w"))[0], ones("w"))
    assert (state.params["w"] == 0.25).all()


def test_an_empty_partition_suggests_the_whole_path():
    step = make_train_step(linear, optim.partition({"gen": ("gen", adam())}))
    with pytest.raises(ValueError, match=r"has no trainable leaf.*did you mean 'gen\.\*'"):
        step.init({"gen": ones("w")})
