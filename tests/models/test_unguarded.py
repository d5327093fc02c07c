"""After its first call a small module runs without the guard, and all that the guard refuses is still refused."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from ftrain import Microbatches, make_train_step, optim
from ftrain._grad import inputs

from ..cases import assert_identical, each, snapshot, squared

X = torch.linspace(-1, 1, 8).view(4, 2)


def network(frozen=False):
    return nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2).requires_grad_(not frozen))


def warmed_up(later, model, **options):
    """A step that runs `later(model)` as its loss from its third call on, and its state after two calls."""
    modes = []

    def loss(m, is_later):
        modes.append(torch._C._len_torch_function_stack())
        return later(m) if is_later else squared(m, X)

    step = make_train_step(loss, optim.sgd(0.1), **options)
    state = step(step(step.init(model), False)[0], False)[0]
    assert modes == [1, 0]
    return step, state


EDITS = {
    "clamp_": lambda w: w.data.clamp_(0, 0.01),
    "a view": lambda w: w.detach()[1].zero_(),
    "an item": lambda w: w.data.__setitem__(0, 5),
    ".data": lambda w: setattr(w, "data", w.data * 2),
    "out": lambda w: torch.mul(w.data, 2, out=w.data),
    "NumPy": lambda w: w.detach().numpy().fill(3),
    "max_norm": lambda w: nn.functional.embedding(torch.tensor([0]), w, max_norm=0.01),
}


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", EDITS)
def test_a_later_edit_of_a_weight_is_refused_and_undone(name, frozen, donate):
    def later(m):
        EDITS[name](m[2].weight)
        return squared(m, X)

    step, state = warmed_up(later, model := network(frozen), donate=donate)
    before = snapshot((state.replace(), model.state_dict()))
    with pytest.raises(RuntimeError, match=r"'2.weight' in place"):
        step(state, True)
    assert_identical((state, model.state_dict()), before)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_edit_is_undone_when_the_loss_raises(error):
    def later(m):
        m[0].weight.data.zero_()
        raise error

    step, state = warmed_up(later, network())
    before = snapshot(state.replace())
    with pytest.raises((error, RuntimeError)):
        step(state, True)
    assert_identical(state, before)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_edit_in_compiled_code_is_refused(backend, precision):
    class Clamping(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                self.weight.clamp_(0, 0.01)
            return super().forward(x)

    torch.compiler.reset()
    step = make_train_step(squared, optim.sgd(), precision)
    with pytest.raises(RuntimeError, match="in place"):
        step(step.init(torch.compile(Clamping(2, 2), backend=backend)), X)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_bound", [False, True])
def test_a_later_checkpoint_inside_functional_call_is_refused(is_bound, reentrant):
    class Checkpointed(nn.Linear):
        def forward(self, x):
            return checkpoint(lambda x: nn.Linear.forward(self, x).sin(), x, use_reentrant=reentrant) if on else x

    def later(m):
        module = m[3] if is_bound else template
        return functional_call(module, {"weight": 2 * m[0].weight}, m[0](X)).sum()

    on, template = False, Checkpointed(2, 2)
    step, state = warmed_up(later, nn.Sequential(*network(), Checkpointed(2, 2)))
    on = True
    with pytest.raises(RuntimeError, match="inside its own functional_call"):
        step(state, True)
    assert template.weight.grad is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_later_checkpoint_is_right_runs_once_and_leaves_other_grads_alone(reentrant):
    gain, calls = torch.full((2,), 3.0, requires_grad=True), []

    def later(m):
        calls.append(None)
        return checkpoint(lambda h: m[2](h * gain).sin(), m[0](X), use_reentrant=reentrant).sum()

    step, state = warmed_up(later, network())
    gain.grad = mine = torch.ones(2)
    found = step.grad(state, True)
    plain = lambda p: ((X @ p["0.weight"].T + p["0.bias"]).mul(3) @ p["2.weight"].T + p["2.bias"]).sin().sum()
    assert_close(found, torch.func.grad(plain)(state.params))
    assert (len(calls), gain.grad is mine, mine.tolist()) == (1, True, [1, 1])


def test_a_later_stale_reference_inside_a_reentrant_checkpoint_is_refused():
    stale = (model := network())[2].weight
    step, state = warmed_up(lambda m: checkpoint(lambda h: h @ stale, m[0](X), use_reentrant=True).sum(), model)
    with pytest.raises(RuntimeError, match=r"original '2.weight'"):
        step(state, True)
    assert stale.grad is None


@pytest.mark.parametrize("edit", [None, lambda t: t.mul_(2), lambda t: t.data[:].mul_(2), lambda t: t.numpy().fill(2)])
def test_a_large_argument_is_not_copied_and_an_edit_of_it_stays_inside(edit, monkeypatch):
    def loss(m, x):
        addresses.append(x.data_ptr())
        if edit:
            edit(x)
        return (m.weight * x).sum(), x

    monkeypatch.setattr(inputs, "LARGEST_COPY", 4)
    monkeypatch.setattr(inputs, "LARGEST_TRIAL_COPY", 4)
    step, x, addresses = make_train_step(loss, optim.sgd(1.0)), torch.ones(2), []
    state = step.init(nn.ParameterDict({"weight": torch.zeros(2)}))
    for _ in range(3):
        state, info = step(state, x)
    value = 2 if edit else 1
    assert (state.params["weight"].tolist(), info.aux.tolist()) == ([-3 * value] * 2, [value] * 2)
    assert (x.tolist(), x._version, set(addresses)) == ([1, 1], 0, {x.data_ptr()})


def test_what_the_user_sets_on_a_module_between_steps_is_seen():
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.gain * self.table * sum(self.factors)

    model = Scaled(2, 1)
    model.gain, model.table, model.factors = 1.0, torch.ones(()), [1.0]
    step = make_train_step(lambda m: m(X).sum(), optim.sgd())
    state = step.init(model)
    changes = [
        lambda: None,
        lambda: setattr(model, "gain", 2.0),
        lambda: model.table.mul_(2),
        lambda: setattr(model, "table", torch.tensor(4.0)),
        lambda: model.factors.append(1.0),
        lambda: model.register_forward_hook(lambda module, args, output: 2 * output),
        lambda: model.bias.register_hook(lambda grad: 2 * grad),
    ]
    for k, change in enumerate(changes):
        change()
        assert [step.grad(state)["bias"].item() for _ in range(2)] == [4 * 2**k] * 2


def test_what_one_loss_sets_on_a_module_is_gone_in_the_next():
    def loss(m):
        seen.append((hasattr(m[0], "mark"), m.training, m[0].weight.requires_grad, m[2].weight.requires_grad))
        m[0].mark = 1
        value = squared(m.eval(), X)
        m[0].weight.requires_grad or m[0].weight.requires_grad_()
        m[2].weight.requires_grad or m[2].weight.requires_grad_()
        return value

    seen, names = [], ["0.weight", "0.bias", "2.*"]
    step = make_train_step(dict.fromkeys(names, loss), each(names, optim.sgd()))
    with pytest.warns(UserWarning, match="mutable=..0.mark"):
        step(step(step.init(network()))[0])
    assert seen == [(False, True, True, False), (False, True, False, False), (False, True, False, True)] * 2


def test_a_step_keeps_no_state_alive():
    step = make_train_step(squared, optim.adam())
    state = step.init(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    gc.disable()
    try:
        for _ in range(3):
            (flat_buffers,) = state._packed.flat_buffers.values()
            storages = [weakref.ref(buffer.flat.untyped_storage()) for buffer in flat_buffers.values()]
            del flat_buffers
            state, _ = step(state, X)
            assert [storage() for storage in storages] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize("edit", [lambda t: np.from_dlpack(t).fill(2), lambda t: torch.ops.aten.mul_.Scalar(t, 2)])
def test_a_loss_that_edits_a_large_argument_in_its_first_pass_keeps_getting_copies(edit, monkeypatch):
    def loss(m, x):
        edit(x)
        return (m.weight * x).sum()

    monkeypatch.setattr(inputs, "LARGEST_COPY", 4)
    step, x = make_train_step(loss, optim.sgd(1.0)), torch.ones(2)
    state = step.init(nn.ParameterDict({"weight": torch.zeros(2)}))
    for _ in range(3):
        state, _ = step(state, x)
    assert (state.params["weight"].tolist(), x.tolist()) == ([-6, -6], [1, 1])


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_windows_over_a_read_only_file_can_be_read_through_numpy(tmp_path):
    np.save(tmp_path / "data.npy", np.ones(2 * 10**6, "f4"))
    windows = torch.from_numpy(np.load(tmp_path / "data.npy", mmap_mode="r")).unfold(0, 10**6, 1)  # 4 TB if copied
    step = make_train_step(lambda m, x: m.w.sum() * x.unsqueeze_(0)[0, :2, :3].numpy().sum().item(), optim.sgd())
    assert step.grad(step.init(nn.ParameterDict({"w": torch.zeros(())})), windows)["w"] == 6


def test_a_later_transpose_of_a_weights_data_is_refused():
    def later(m):
        m[0].weight.data = m[0].weight.data.T
        return squared(m, X)

    step, state = warmed_up(later, network())
    with pytest.raises(RuntimeError, match=r"'0.weight' in place"):
        step(state, True)


def test_a_later_gradient_hook_does_not_run_the_loss_twice():
    def later(m):
        calls.append(None)
        m.last = y = m(X)
        y.register_hook(lambda grad: grad.clamp(-1, 1))
        return y.sum()

    calls = []
    step, state = warmed_up(later, network())
    step(state, True)
    assert len(calls) == 1


def test_a_tensor_from_inference_mode_can_be_used_later():
    with torch.inference_mode():
        table = torch.full((4, 2), 3.0)
    step, state = warmed_up(lambda m: (m(X) * table).sum(), network())
    assert [step.grad(state, True)["2.bias"].tolist() for _ in range(2)] == [[12, 12]] * 2


def test_what_batch_weight_sets_on_a_module_is_seen():
    model = nn.Linear(2, 1)
    model.gain = 1.0
    weight = lambda x: setattr(model, "gain", 5.0) or 1.0
    step = make_train_step(lambda m, x: m(x).sum() * m.gain, optim.sgd(), batch_weight=weight)
    assert step.grad(step.init(model), Microbatches([X, X]))["bias"] == 20
