"""`torch.compile(model)` inside an eager step: the way for varying shapes."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ftrain import make_train_step, optim

SPEC = optim.partition({"body": ("*body*", optim.sgd(0.1, 0.5)), "rest": (..., optim.sgd(0.05))})


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.head = nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.norm(self.body(x)).tanh())


def loss(model, x):
    return model(x).float().square().mean()


@pytest.mark.parametrize(
    ("how", "backend", "precision", "donate"),
    [
        ("wrapper", "eager", "fp32", False),
        ("wrapper", "aot_eager", "bf16", True),
        ("in place", "aot_eager", "fp32", True),
        ("in place", "eager", "bf16", False),
        ("loss", "aot_eager", "fp32", False),
        ("loss", "aot_eager", "bf16", True),
    ],
)
def test_no_step_length_toggle_or_state_compiles_it_again(how, backend, precision, donate):
    graphs = []

    def counting(graph, inputs):
        graphs.append(torch._dynamo.lookup_backend(backend)(graph, inputs))  # dynamo may abandon a graph in here
        return graphs[-1]

    torch.compiler.reset()
    options, model = {"backend": counting, "dynamic": True, "fullgraph": True}, Net()
    twin = torch.compile(copy.deepcopy(model), **options) if how == "wrapper" else copy.deepcopy(model)
    if how == "in place":
        twin.compile(**options)
    losses = torch.compile(loss, **options) if how == "loss" else loss, loss
    steps = [make_train_step(each, SPEC, precision, donate=donate) for each in losses]
    states, counts = [step.init(each) for step, each in zip(steps, (twin, model))], []
    toggles = [how == "loss", True, False, True, torch.tensor(False), False, torch.tensor(True), True]
    for length, toggle in enumerate(toggles, 11):
        x, active = torch.randn(3, length, 4), {"body": toggle, "rest": True}
        steps[0](copy.deepcopy(states[0]), x, active=active)
        states = [step(state, x, active=active)[0] for step, state in zip(steps, states)]
        counts.append(len(graphs))
    assert counts == [1] * len(toggles)
    assert_close(*(list(state.params.values()) for state in states))
