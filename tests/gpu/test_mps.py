"""MPS has no float64, and can't slice a storage. Other devices stand in for it, under modes that refuse both."""

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import ftrain
from ftrain import make_train_step, optim, tree
from ftrain._base import tensors

from ..cases import assert_identical, linear
from ..optimizers.table import first_weights
from ..optimizers.test_conformance import CASES as ROWS
from .cases import CASES, batches


class Refused(BaseException):
    """No fallback in the step can catch it."""


class WithoutFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if any(isinstance(t, Tensor) and t.is_meta and t.dtype == torch.float64 for t in tree.leaves(result)):
            raise Refused(f"{func} gives float64")
        return result


@pytest.fixture
def _like_mps():
    """The meta device has no float64, and neither it nor the CPU may have a storage sliced."""
    tensors.METAL.update({"meta", "cpu"})
    yield
    tensors.METAL.difference_update({"meta", "cpu"})


def test_the_mode_refuses_a_step_that_takes_the_device_for_a_gpu():
    step, state = CASES["fp16"].start("meta", jit=False)
    with pytest.raises(Refused), WithoutFloat64():
        step(state, batches("meta")[0])


@pytest.mark.usefixtures("_like_mps")
@pytest.mark.parametrize("name", CASES)
def test_a_step_needs_no_float64(name):
    with WithoutFloat64():
        step, state = CASES[name].start("meta")
        for batch in batches("meta", 2):
            state, _ = CASES[name].call(step, state, batch)
        assert all(leaf.is_meta for leaf in tree.leaves(state.opt_state))


@pytest.mark.usefixtures("_like_mps")
@pytest.mark.parametrize("row", [row for row in ROWS if not row.on_host and not row.needs_loss], ids=lambda c: c.name)
def test_a_state_moves_there_and_its_optimizer_needs_no_float64(row):
    step, params = make_train_step(linear, row.spec), first_weights(row, torch.float32)
    with WithoutFloat64():
        state = step.init(params).to("meta")
        assert step.update(state, tree.map(lambda w: w.to("meta"), params))[0].step == 1


@pytest.mark.usefixtures("_like_mps")
def test_a_state_is_read_edited_and_saved_without_slicing_a_storage(monkeypatch, tmp_path):
    def refuse(storage, index):
        raise Refused("a storage is sliced")

    monkeypatch.setattr(torch.UntypedStorage, "__getitem__", refuse)
    step = make_train_step(lambda p: p["a"].sum() + p["b"].sum(), optim.sgd(1.0, momentum=0.5))
    state, _ = step(step.init({"a": torch.zeros(3), "b": torch.zeros(2)}))
    state.params["b"].fill_(5.0)
    assert step(state)[0].params["b"].tolist() == [3.5, 3.5]
    ftrain.save(tmp_path / "state", state)
    assert_identical(ftrain.load(tmp_path / "state", state), state)


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")
@pytest.mark.parametrize("name", ["fp32", "toggles and rates", "microbatches", "edited state"])
def test_mps_itself_equals_the_cpu(name):
    results = []
    for device in ("mps", "cpu"):
        step, state = CASES[name].start(device)
        for batch in batches(device):
            state, _ = CASES[name].call(step, state, batch)
        results.append(state.to("cpu").params)
    torch.testing.assert_close(*results, rtol=3e-3, atol=1e-3)
