"""Hooks that a model installs on itself go away with the attributes that record them."""

import pytest
import torch
from torch import nn

import ftrain
from ftrain import make_train_step, optim

from ..cases import ENGINES, assert_trains_like_torch, squared


class HooksItself(nn.Module):
    """As a transformers model does, the first time that it is asked for its hidden states."""

    def __init__(self):
        super().__init__()
        self.layer, self.is_hooked = nn.Linear(4, 4), None
        self.layer.register_forward_pre_hook(lambda module, args: args[0] + 1)

    def forward(self, x):
        if not self.is_hooked:
            self.layer.register_forward_hook(lambda module, args, kwargs, y: 0.5 * y, with_kwargs=True)
            self.is_hooked = True
        return self.layer(x)


@pytest.mark.parametrize("autodiff", ENGINES)
def test_a_model_that_hooks_itself_trains_like_torch(autodiff):
    assert_trains_like_torch(HooksItself(), squared, torch.randn(3, 6, 4), autodiff=autodiff)


def test_bind_leaves_no_hook_behind():
    model, x = HooksItself(), torch.randn(6, 4)
    with ftrain.bind(make_train_step(squared, optim.sgd()).init(model)) as bound:
        inside = bound(x)
    assert torch.equal(model(x), inside)


@pytest.mark.parametrize("autodiff", ENGINES)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_hook_that_masks_a_float32_gradient_works_on_the_half_copy(precision, autodiff):
    model, twin = nn.Linear(4, 4), nn.Linear(4, 4)
    twin.load_state_dict(model.state_dict())
    for layer in (model, twin):
        layer.weight.register_hook(lambda grad: grad * torch.eye(4))
    batches = torch.randn(3, 6, 4)
    assert_trains_like_torch(model, squared, batches, precision, twin=twin, tolerance=1e-3, autodiff=autodiff)


def test_a_hook_that_waits_for_the_grad_field_is_warned_of():
    model, step = nn.Linear(4, 4), make_train_step(squared, optim.sgd())
    model.bias.register_post_accumulate_grad_hook(print)
    with pytest.warns(UserWarning, match="hook of 'bias' never runs"):
        step(step.init(model), torch.ones(4))
