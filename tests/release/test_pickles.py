"""What the first release pickled still opens, and a new pickle names nothing private."""

import io
import pickle
import re
from pathlib import Path

import pytest
import torch

import ftrain
from ftrain import make_train_step, optim, schedules

from .runs import PICKLED, STEPS, advance, module_loss, network, start, values, wave
from .test_runs import RECORDED, assert_as_recorded


@pytest.fixture
def stored():
    return torch.load(Path(__file__).with_name("pickles.pt"), weights_only=False)


@pytest.mark.parametrize("name", PICKLED)
def test_a_stored_state_resumes_under_a_stored_step_and_a_new_one(name, stored):
    old_step, state = stored[name]
    for step in (old_step, start(name)[0]):
        assert_as_recorded(name, values(advance(name, step, state, STEPS)[0]), RECORDED[name]["state"])


def test_a_stored_state_gives_its_modules_back(stored):
    _, state = stored["fp16"]
    assert torch.equal(ftrain.write_back(state)[0].weight, state.params["0.weight"])


def test_the_other_stored_values_still_work(stored):
    others = stored["others"]
    assert others["info"].applied
    assert len(others["history"]["loss"]) == 2
    assert "NaN" in str(others["diagnosis"])
    assert others["zero"] == ftrain.Zero()
    assert others["plateau"] == schedules.reduce_on_plateau(0.1).update(1.0)
    step = make_train_step(module_loss, others["spec"], others["policy"])
    assert step(step.init(network()), others["parts"])[1].applied
    assert torch.equal(torch.cat(list(others["parts"])), wave(6, 4))


@pytest.mark.parametrize("name", PICKLED)
def test_a_new_pickle_names_only_public_modules_and_resumes(name):
    step, state = start(name)
    data = pickle.dumps((step, advance(name, step, state, 2)[0]))
    assert b"ftrain" in data
    assert not re.findall(rb"ftrain[.\w]*\._\w+", data)
    assert_as_recorded(name, values(advance(name, *pickle.loads(data), STEPS)[0]), RECORDED[name]["state"])


def test_a_copied_step_keeps_the_losses_that_it_was_made_with():
    losses = {"all": torch.sum}
    step = make_train_step(losses, optim.partition({"all": ("*", optim.sgd(1.0))}))
    losses["all"] = torch.mean
    step = pickle.loads(pickle.dumps(step))
    assert step(step.init(torch.zeros(2)))[0].params.tolist() == [-1, -1]


def test_a_moved_function_is_found_under_its_old_name():
    assert pickle.loads(b"cftrain._bind\nwrite_back\n.") is ftrain.write_back


def test_torch_load_allows_an_old_spec_that_the_user_has_allowed(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(optim.adam, "__module__", "ftrain.optim._adam")
        torch.save(optim.adam(0.1), file := io.BytesIO())
    with torch.serialization.safe_globals([optim.adam]):
        assert torch.load(io.BytesIO(file.getvalue())) == optim.adam(0.1)
