"""`torch.compile(model)` inside an eager step: the way for varying shapes."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ftrain import make_train_step, optim


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_no_step_length_toggle_or_state_compiles_it_again(precision, donate):
    graphs = []
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 2))
    compiled = copy.deepcopy(model)
    compiled.compile(backend=lambda graph, inputs: graphs.append(graph) or graph, dynamic=True, fullgraph=True)
    spec = optim.partition({"body": ("0.*", optim.sgd(0.1, 0.5)), "rest": (..., optim.sgd(0.05))})
    step = make_train_step(lambda m, x: m(x).float().square().mean(), spec, precision, donate=donate)
    states, counts = [step.init(compiled), step.init(model)], []
    toggles = [True, False, True, torch.tensor(False), False, torch.tensor(True), True]
    for length, toggle in enumerate(toggles, 11):
        x, active = torch.randn(3, length, 4), {"body": toggle, "rest": True}
        step(copy.deepcopy(states[0]), x, active=active)
        states = [step(state, x, active=active)[0] for state in states]
        counts.append(len(graphs))
    print(counts)
    assert counts == [1] * len(toggles)
    assert_close(states[0].params, states[1].params)
