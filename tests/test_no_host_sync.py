"""The step never reads a value. The meta device stands in for an accelerator: it has none to read."""

import pytest
import torch

from ftrain import make_train_step, optim

from .cases import ENGINES, batchnorm_net, squared

SPEC = optim.chain(
    optim.clip_by_global_norm(1.0),
    optim.partition(
        {"body": ("0.*", optim.adamw(lambda count: 0.1 / (1 + count))), "rest": (..., optim.sgd(0.1, 0.9))}
    ),
)


@pytest.mark.parametrize("autodiff", ENGINES)
@pytest.mark.parametrize("donate", [False, True])
def test_a_step_runs_on_a_device_without_values(donate, autodiff):
    loss = lambda m, x: m[1](m[0](x.to(m[0].weight.dtype)).float()).square().mean()  # meta has no autocast
    step = make_train_step(loss, SPEC, "fp16", donate=donate, autodiff=autodiff)
    state = step.init(batchnorm_net()).to("meta")
    toggle, lr = torch.ones((), dtype=torch.bool, device="meta"), torch.ones((), device="meta")
    for _ in range(2):
        state, info = step(state, torch.ones(8, 4, device="meta"), active={"body": toggle, "rest": True})
        state, info = step.update(state, state.params, scale=state.loss_scale, hyper={"rest": {"lr": lr}})
    assert all(leaf.is_meta for leaf in (info.grad_norm, info.applied, info.lr["body"], *state.params.values()))
    assert state.step == 4


def test_reading_a_value_there_does_fail():
    step = make_train_step(squared, optim.sgd(lambda count: 0.1 / (1 + int(count))))
    with pytest.raises(RuntimeError, match="meta"):
        step(step.init(batchnorm_net()).to("meta"), torch.ones(8, 4, device="meta"))
