"""Plain attributes without `mutable=`: a warning with the exact cure for state, and none for what does no harm."""

import ast
import copy
import re
import types
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ftrain import make_train_step, optim

from ..cases import assert_trains_like_torch
from .stateful_zoo import Measured, TruncatedBPTT, batches, call

ABSENT = object()
STATE = {
    "tensor": (torch.zeros(4), lambda old: old, lambda y: y.detach()),
    "graph": (torch.zeros(4), lambda old: old.detach(), lambda y: y),
    "none": (None, lambda old: 0 if old is None else old, lambda y: y.detach()),
    "absent": (ABSENT, lambda old: 0 if old is None else old, lambda y: y.detach()),
    "tuple": ((torch.zeros(4),) * 2, lambda old: old[1], lambda y: (y.detach(), -y.detach())),
    "list": ([torch.zeros(4)], lambda old: old[0], lambda y: [y.detach()]),
    "dict": ({}, lambda old: old.get("h", 0), lambda y: {"h": y.detach()}),
    "number": (0.0, lambda old: old, lambda y: y.sum().item()),
    "numpy number": (np.float32(0), float, lambda y: np.float32(y.sum().item())),
    "array": (np.zeros(4, "float32"), torch.from_numpy, lambda y: y.detach().numpy()),
    "through Python": (None, lambda old: 0 if old is None else old, lambda y: torch.tensor(y.tolist())),
}


class Cell(nn.Linear):
    def __init__(self, kind, is_read=True):
        super().__init__(4, 4)
        self.kind, self.is_read = kind, is_read
        if STATE[kind][0] is not ABSENT:
            self.kept = copy.deepcopy(STATE[kind][0])

    def forward(self, x):
        _, read, keep = STATE[self.kind]
        y = super().forward(x + read(getattr(self, "kept", None)) if self.is_read else x).tanh()
        self.kept = keep(y.mean(0))
        return y


def loss(model, x):
    return (model(x) - x).square().mean()


def run(model, loss, edit=lambda model, k: None, **options):
    """The losses and the warnings of four steps."""
    step = make_train_step(loss, optim.sgd(0.1), **options)
    state, losses = step.init(model), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for k, x in enumerate(batches()):
            edit(model, k)
            state, info = step(state, x)
            losses.append(info.loss.item())
    return losses, [str(warning.message) for warning in caught if warning.category is UserWarning]


def cure(messages):
    return ast.literal_eval(re.search(r"mutable=(\[.*?\])", messages[-1])[1])


@pytest.mark.parametrize("kind", STATE)
def test_each_kind_of_state_is_warned_of_once_with_a_cure_that_works(kind):
    _, messages = run(nn.Sequential(Cell(kind)), loss)
    assert (len(messages), cure(messages)) == (1, ["0.kept"])
    assert_trains_like_torch(nn.Sequential(Cell(kind)), loss, batches(), mutable=cure(messages))


@pytest.mark.parametrize("make", [TruncatedBPTT, Measured])
def test_the_cure_for_real_models_is_complete(make):
    assert_trains_like_torch(make(), call, batches(), mutable=cure(run(make(), call)[1]))


def test_the_cure_keeps_the_selector_that_the_step_has_and_is_short_for_many_layers():
    model = nn.Sequential(*(Cell("none") for _ in range(10)))
    assert cure(run(model, loss, mutable="0.kept")[1]) == ["0.kept", "*.kept"]


@pytest.mark.parametrize("kind", ["graph", "none", "absent", "dict"])
def test_a_value_that_is_assigned_before_it_is_read_gets_no_warning(kind):
    def with_term(model, x):
        return loss(model, x) + (model.kept["h"] if kind == "dict" else model.kept).sum()

    assert_trains_like_torch(Cell(kind, is_read=False), with_term, batches())


def test_a_state_that_the_user_sets_before_each_step_gets_no_warning():
    assert run(Cell("graph"), loss, lambda model, k: setattr(model, "kept", torch.full((4,), k / 4)))[1] == []


def test_a_compiled_model_is_warned_of_too():
    model = torch.compile(Cell("none"), backend="eager", fullgraph=True)
    assert "kept" in cure(run(model, loss)[1])[0]


def test_jit_is_warned_of_too():
    assert cure(run(Cell("none"), loss, jit=True)[1]) == ["kept"]


def test_an_object_that_no_state_can_carry_is_named():
    def with_object(model, x):
        model.memory = types.SimpleNamespace(calls=1 + (model.memory.calls if model.memory else 0))
        return loss(model, x)

    (model := nn.Linear(4, 4)).memory = None
    assert "'memory', since it holds an object of type SimpleNamespace" in run(model, with_object)[1][0]


def test_a_layer_that_the_forward_pass_creates_is_warned_of():
    def with_head(model, x):
        model.head = nn.Linear(4, 4)
        return loss(model.head, model(x))

    assert "created the submodule 'head'" in run(nn.Linear(4, 4), with_head)[1][0]


class Cached(nn.Linear):
    """The table's values depend on the longest input so far, unless it starts as None."""

    def __init__(self, where):
        super().__init__(4, 4)
        self.where, self.length, self.table = where, 0, None
        if where == "buffer":
            del self.table
            self.register_buffer("table", None, persistent=False)
        if where != "none":
            self.build(2)

    def build(self, length):
        self.length, self.table = length, torch.arange(length)[:, None] / (1 if self.where == "none" else length)

    def forward(self, x):
        if len(x) > self.length:
            self.build(len(x))
        return super().forward(x) + self.table[: len(x)]


@pytest.mark.parametrize("where", ["none", "attribute", "buffer"])
def test_a_cache_and_its_length_stay_together(where):
    assert_trains_like_torch(Cached(where), loss, [torch.randn(rows, 4) for rows in (2, 5, 3, 7, 4)])


@pytest.mark.parametrize("move", [lambda old: old * 0.5, lambda old: old + torch.randn(4), lambda old: old.add_(1)])
def test_a_running_value_that_depends_on_no_data_is_no_cache(move):
    def with_gain(model, x):
        if model.gain is None:
            model.gain = torch.ones(4)
        model.gain = move(model.gain)
        return loss(model, x * model.gain)

    (model := nn.Linear(4, 4)).gain = None
    assert cure(run(model, with_gain)[1]) == ["gain"]


def test_a_counter_beside_a_cache_is_carried():
    def counting(model, x):
        model.mask, model.tokens = torch.ones(4) if model.mask is None else model.mask, model.tokens + len(x)
        return loss(model, x * model.mask) * model.tokens / 8

    (model := nn.Linear(4, 4)).mask, model.tokens = None, 0
    assert_trains_like_torch(model, counting, batches())


@pytest.mark.parametrize(
    ("prepare", "change", "message"),
    [
        (lambda m: setattr(m, "h", [torch.zeros(4)]), lambda m, y: m.h.__setitem__(0, y), r"items of 'h'.*\['h'\]"),
        (lambda m: setattr(m, "row", m.q[0]), lambda m, y: m.q.add_(y), "'row' holds 'q' or a view"),
        (lambda m: setattr(m, "all", [m.q]), lambda m, y: m.q.add_(y), "'all' holds 'q' or a view"),
        (lambda m: None, lambda m, y: m.training and m.eval(), r"'training'.*step.init\(state\)"),
        (lambda m: setattr(m, "act", torch.tanh), lambda m, y: m.act(y).sum() and setattr(m, "act", abs), "'act'"),
        (lambda m: setattr(m, "act", nn.Tanh()), lambda m, y: setattr(m, "act", nn.ReLU()), "replaced the submodule"),
    ],
)
def test_other_changes_that_a_step_would_miss(prepare, change, message):
    def changing(model, x):
        change(model, model(x).detach()[0])
        return loss(model, x)

    (model := nn.Linear(4, 4)).register_buffer("q", torch.zeros(2, 4))
    prepare(model)
    assert re.search(message, run(model, changing)[1][0])


def test_one_tensor_under_two_mutable_names_is_warned_of():
    (model := nn.Linear(4, 4)).a = model.b = torch.zeros(4)
    _, messages = run(model, lambda m, x: loss(m, x + m.b) + m.a.add_(1).sum(), mutable=["a", "b"])
    assert "'b' holds 'a'" in messages[0]


def test_a_running_value_in_a_namespace_argument_is_warned_of():
    def carrying(model, x, carry):
        carry.h = model(x + carry.h).detach()
        return loss(model, x)

    step = make_train_step(carrying, optim.sgd())
    with pytest.warns(UserWarning, match="'h' of its SimpleNamespace argument.*aux"):
        step(step.init(nn.Linear(4, 4)), torch.ones(4), types.SimpleNamespace(h=torch.zeros(4)))


EDITS = {
    "none": lambda layer: None,
    "weight": lambda layer: layer.weight.detach().mul_(0.5),
    "data": lambda layer: layer.weight.data.mul_(0.5),
    "new weight": lambda layer: setattr(layer, "bias", nn.Parameter(torch.ones(4))),
    "buffer": lambda layer: layer.shift.add_(1),
    "new buffer": lambda layer: setattr(layer, "shift", torch.ones(4)),
    "reset": lambda layer: setattr(layer, "kept", copy.deepcopy(STATE[layer.kind][0])),
    "setting": lambda layer: setattr(layer, "is_read", not layer.is_read),
}


class Shifted(Cell):
    def __init__(self, kind, is_read, moves):
        super().__init__(kind, is_read)
        self.moves = moves
        self.register_buffer("shift", torch.zeros(4))

    def forward(self, x):
        y = super().forward(x + self.shift)
        if self.moves:
            self.shift = y.detach()[0]
        return y


@given(
    layers=st.lists(
        st.tuples(st.sampled_from(sorted(STATE.keys() - {"absent"})), st.booleans(), st.booleans()),
        min_size=1,
        max_size=3,
    ),
    edit=st.sampled_from(sorted(EDITS)),
    when=st.integers(0, 3),
    mutable=st.sampled_from([None, "0.kept", "*.kept", ...]),
)
def test_random_modules_and_edits_give_a_plain_loops_losses_or_a_message(layers, edit, when, mutable):
    def apply(model, k):
        return k == when and EDITS[edit](model[-1])

    torch.manual_seed(0)
    twin = copy.deepcopy(model := nn.Sequential(*(Shifted(*layer) for layer in layers)))
    losses, messages = run(model, loss, apply, mutable=mutable)
    expected = []
    for k, x in enumerate(batches()):
        apply(twin, k)
        twin.zero_grad()
        (value := loss(twin, x)).backward()
        torch.optim.SGD(twin.parameters(), 0.1).step()
        expected.append(value.item())
    if mutable in ("*.kept", ...) and edit in ("none", "setting"):
        assert not messages
    assert losses == pytest.approx(expected, rel=1e-4) or any("step" in message for message in messages)
