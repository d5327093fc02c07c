"""A frozen base is never copied, and `release` frees a module's own copy of what is trained."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ftrain
from ftrain import make_train_step, optim, tree

from ..cases import ENGINES, PRECISIONS, assert_identical, squared
from . import zoo


def with_frozen_base():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 64).requires_grad_(False), nn.Linear(64, 2))


@pytest.mark.parametrize("autodiff", ENGINES)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("how", ["requires_grad", "optim.frozen"])
def test_a_frozen_base_has_no_copy_and_no_slots(how, precision, autodiff):
    def loss(model, x):
        return squared(model, x), torch.func.debug_unwrap(model[1].weight).data_ptr()

    model, spec = with_frozen_base(), optim.adamw()
    if how == "optim.frozen":
        model.requires_grad_()
        spec = optim.partition({"base": ("1.*", optim.frozen()), "rest": (..., spec)})
    step = make_train_step(loss, spec, precision, loss_scale=4.0, autodiff=autodiff)
    state, info = step(step.init(model), torch.randn(3, 4))
    ftrain.release(state)
    ftrain.write_back(state)
    base = model[1].weight
    assert info.applied
    assert info.aux == base.data_ptr()
    assert [leaf.data_ptr() for leaf in tree.leaves(state) if leaf.shape == base.shape] == [base.data_ptr()]


def test_release_frees_the_first_weights():
    model = with_frozen_base()
    step = make_train_step(squared, optim.adamw())
    state, _ = step(step.init(model), torch.randn(3, 4))
    storages = {name: weakref.ref(param.untyped_storage()) for name, param in model.named_parameters()}
    ftrain.release(state)
    assert [name for name, storage in storages.items() if storage() is not None] == ["1.weight", "1.bias"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("kind", ["LSTM", "spectral norm", "reentrant checkpoint", "sparse embeddings"])
def test_a_released_model_trains_binds_and_comes_back(kind, precision):
    kept, x = zoo.MODELS[kind](), torch.randn(6, 4)
    released, results = copy.deepcopy(kept), []
    for model in (kept, released):
        step = make_train_step(squared, optim.adamw(), precision, loss_scale=4.0, donate=True)
        state = step.init(model)
        if model is released:
            ftrain.release(state)
        for _ in range(2):
            state, _ = step(state, x)
        with ftrain.bind(state) as bound:
            inside = bound(x)
        ftrain.write_back(state)
        assert_close(model.eval()(x), inside)
        results.append(dict(model.state_dict()))
    assert_identical(*results)


def test_a_released_model_needs_its_state():
    model, step = with_frozen_base(), make_train_step(squared, optim.adamw())
    ftrain.release(state := step.init(model))
    with pytest.raises(ValueError, match=r"'0.weight' is empty.*write_back"):
        step.init(model)
    assert_identical(step.init(state).params, state.params)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("kind", ["experts", "reentrant checkpoint", "gradient penalty"])
def test_a_step_leaves_no_tensor_for_the_cycle_collector(kind, precision):
    """Such garbage holds old states and gradients for as long as the collector happens not to run."""
    step = make_train_step(lambda m, x: (squared(m, x), [x]), optim.adamw(), precision)
    state, x = step.init(zoo.MODELS[kind]()), torch.randn(6, 4)
    gc.freeze()  # so that only what the steps make is looked at
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        for _ in range(2):
            state, _ = step(state, x)
        gc.collect()
        assert not [found.shape for found in gc.garbage if issubclass(type(found), torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.unfreeze()
