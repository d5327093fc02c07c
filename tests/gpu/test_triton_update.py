"""`step.update` through the Triton kernels: on a GPU, and on the CPU where `TRITON_INTERPRET=1` is set.

Triton reads that variable when it is imported, so `test_triton_interpreted.py` runs this file in a new process.
"""

import copy
import functools
import os
from dataclasses import dataclass

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from ftrain import Zero, make_train_step, optim
from ftrain._state.flat_group import FlatGroup, Leaf
from ftrain._update import packed
from ftrain._update.triton import check as triton_check
from ftrain._update.triton import update as triton_update
from ftrain._update.triton.tables import TILE, Sources

from ..cases import INF, NAN, assert_identical, linear, snapshot, step_on, trained

pytest.importorskip("triton")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
pytestmark = [] if INTERPRETED else [pytest.mark.cuda]

ADAMW = optim.adamw(0.05, weight_decay=0.1)
LEAVES = {
    "empty": lambda: torch.zeros(0, 3),
    "scalar": lambda: torch.randn(()),
    "vector": lambda: torch.randn(130),
    "one tile": lambda: torch.randn(TILE // 64, 64),
    "ragged": lambda: torch.randn(TILE // 37 + 9, 37),
    "transposed": lambda: torch.randn(5, 30).t(),
    "channels last": lambda: torch.randn(4, 3, 2, 5).to(memory_format=torch.channels_last),
}
LAYOUTS = {
    "as the leaf": lambda grad: grad,
    "contiguous": lambda grad: grad.contiguous(),
    "misaligned": lambda grad: torch.cat([grad.new_full((1,), NAN), grad.flatten()])[1:].view(grad.shape),
    "before a NaN": lambda grad: torch.cat([grad.flatten(), grad.new_full((TILE,), NAN)])[:-TILE].view(grad.shape),
    "strided": lambda grad: torch.stack([grad, grad * NAN], -1)[..., 0],
    "expanded": lambda grad: grad.sum().expand_as(grad),
    "negated lazily": torch._neg_view,
}
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def ones(*shape):
    return torch.ones(shape, device=DEVICE)


@pytest.fixture
def launches(monkeypatch):
    names, launch = [], triton_update.TritonUpdate._launch

    def record(job, name, *arguments, **variant):
        names.extend([name] * (job.group.partitions != ("check",)))
        launch(job, name, *arguments, **variant)

    monkeypatch.setattr(triton_update.TritonUpdate, "_launch", record)
    return names


@st.composite
def runs(draw):
    kinds = ["ragged", "vector", *draw(st.lists(st.sampled_from(list(LEAVES)), max_size=3))]
    form = st.tuples(st.sampled_from(DTYPES), st.sampled_from(list(LAYOUTS)))
    step = {
        "forms": st.tuples(*[st.one_of(form, form.map(tuple), st.sampled_from([None, Zero()]))] * len(kinds)),
        "fault": st.sampled_from([None, None, None, INF, NAN]),
        "toggles": st.sampled_from([(True, True), (True, True), (True, False), (False, True), (False, False)]),
        "lr": st.sampled_from([0.05, 0.3]),
    }
    return {
        "kinds": kinds,
        "in_first": [True, False, *(draw(st.booleans()) for _ in kinds[2:])],
        "steps": draw(st.lists(st.fixed_dictionaries(step), min_size=2, max_size=3)),
        "unused": draw(st.sampled_from(["skip", "zero"])),
        "seed": draw(st.integers(0, 1000)),
    }


_HALF = (torch.float16, "as the leaf")
EVERYTHING = {
    "kinds": ["ragged", "vector", "empty", "channels last", "transposed"],
    "in_first": [True, False, True, True, False],
    "steps": [
        {"forms": (_HALF, _HALF, _HALF, Zero(), _HALF), "fault": None, "toggles": (True, False), "lr": 0.05},
        {"forms": (_HALF,) * 5, "fault": INF, "toggles": (True, True), "lr": 0.05},
        {"forms": (_HALF,) * 5, "fault": NAN, "toggles": (False, True), "lr": 0.05},
        {"forms": (_HALF, None, None, _HALF, _HALF), "fault": None, "toggles": (True, True), "lr": 0.3},
    ],
    "unused": "skip",
    "seed": 0,
}


def play(run, precision, make_step):
    torch.manual_seed(run["seed"])
    other = optim.adam(0.1, (0.5, 0.9), 1e-2, 0.2, maximize=True, bias_correction=False)
    parts = {"first": (run["in_first"], ADAMW), "other": (..., optim.chain(optim.clip_by_global_norm(1.5), other))}
    spec = optim.chain(optim.clip_by_global_norm(3.0), optim.partition(parts))
    step = make_step(linear, spec, precision, unused=run["unused"])
    state, history = step.init([LEAVES[kind]().to(DEVICE) for kind in run["kinds"]]), []
    for plan in run["steps"]:
        grads = [4 * LEAVES[kind]().to(DEVICE) for kind in run["kinds"]]
        if plan["fault"]:
            grads[0][-1, -1] = plan["fault"]
        grads = [LAYOUTS[f[1]](g.to(f[0])) if isinstance(f, tuple) else f for g, f in zip(grads, plan["forms"])]
        active = {name: torch.tensor(flag, device=DEVICE) for name, flag in zip(parts, plan["toggles"])}
        state, info = step.update(state, grads, scale=4.0, active=active, hyper={"first": {"lr": plan["lr"]}})
        seen = state._current().weights(low_precision=True)
        assert_identical(seen, [master.to(low.dtype) for master, low in zip(state._current().weights(), seen)])
        history.append(snapshot(info))
    return repr(step), (history, snapshot(state))


@pytest.mark.parametrize(("precision", "donate"), [("fp16", False), ("fp16", True), ("bf16", False), ("fp32", True)])
@settings(max_examples=3 if INTERPRETED else 50)
@given(runs())
@example(EVERYTHING)
def test_triton_equals_the_reference(precision, donate, run):
    path, found = play(run, precision, lambda *args, **options: make_train_step(*args, donate=donate, **options))
    _, expected = play(run, precision, lambda *args, **options: step_on("reference", *args, **options))
    assert_close(found, expected, rtol=1e-5, atol=2e-6, equal_nan=True)
    assert path.endswith("update: the Triton kernel") or not any(info[0] | info[1] for info in found[0])


@pytest.mark.parametrize("dtype", DTYPES)
def test_triton_reads_every_layout_and_matches_torch(dtype):
    params = {name: LEAVES["ragged"]().to(DEVICE) for name in LAYOUTS}
    params |= {name: make().to(DEVICE) for name, make in LEAVES.items()}
    twins = {name: param.clone().requires_grad_() for name, param in params.items()}
    optimizer = torch.optim.AdamW(twins.values(), 0.05, eps=1e-3, weight_decay=0.1)
    spec = optim.chain(optim.clip_by_global_norm(2.0), optim.adamw(0.05, eps=1e-3, weight_decay=0.1))
    step = make_train_step(linear, spec, "fp16")
    state = step.init(params)
    for _ in range(2 if dtype == torch.float16 else 1):
        grads = {n: LAYOUTS.get(n, LAYOUTS["contiguous"])(torch.randn_like(p, dtype=dtype)) for n, p in params.items()}
        state, info = step.update(state, grads, scale=8.0)
        for name, twin in twins.items():
            twin.grad = grads[name].float() / 8
        assert_close(info.grad_norm, torch.nn.utils.clip_grad_norm_(twins.values(), 2.0), rtol=1e-5, atol=0)
        optimizer.step()
    assert_close(state.params, twins)
    assert repr(step).endswith("update: the Triton kernel")


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("fault", [INF, -INF, NAN, 1e30])
def test_a_triton_skip_is_bit_identical_and_backs_the_scale_off(fault, donate):
    step = make_train_step(linear, ADAMW, "fp16", donate=donate)
    state, _ = step.update(step.init({"a": -0.0 * ones(3), "b": ones(2, TILE)}), {"a": None, "b": ones(2, TILE)})
    before, bad = copy.deepcopy(state), ones(2, TILE)
    bad[1, 77] = fault
    state, info = step.update(state, {"a": ones(3), "b": bad})
    assert info.found_inf
    assert_identical(state._current().weights(low_precision=True)[1], before.params["b"].half())
    assert_identical(trained(state), trained(before))
    assert state.params["a"].signbit().all()
    assert state.loss_scale == before.loss_scale / 2


def test_a_pure_triton_update_changes_nothing_and_a_donated_one_stays_in_place():
    pure, donating = (make_train_step(linear, ADAMW, "bf16", donate=donate) for donate in (False, True))
    grads = {"w": torch.randn(70, 70, device=DEVICE)}
    state, _ = pure.update(pure.init({"w": ones(70, 70)}), grads)
    given = [state._current().weights(), state._current().weights(low_precision=True), grads]
    before = snapshot(given)
    expected, _ = pure.update(state, grads)
    assert_identical(given, before)
    found, _ = donating.update(state, grads)
    assert found._current().weights()[0].data_ptr() == given[0][0].data_ptr()
    assert found._current().weights(low_precision=True)[0].data_ptr() == given[1][0].data_ptr()
    assert_identical(found, expected)


def test_tritons_norm_does_not_depend_on_where_a_gradient_lies():
    step, grad = make_train_step(linear, ADAMW), torch.randn(3, TILE, device=DEVICE).exp().half()
    state = step.init(ones(3, TILE))
    assert_identical(step.update(state, grad), step.update(state, LAYOUTS["misaligned"](grad)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_tritons_half_copy_rounds_as_torch_does(dtype):
    ulp = torch.finfo(dtype).eps
    ties = [1 + ulp / 2, 1 + 3 * ulp / 2, -2 + ulp / 2, 1 + ulp / 2 + 2**-23, 2**-25, 3 * 2**-25, 1e-40, 65504, -0.0]
    step = make_train_step(linear, ADAMW, "fp16" if dtype == torch.float16 else "bf16", donate=True)
    state = step.init({"w": ones(1, len(ties) + 3), "other": ones(1, 1)})
    state.params["w"].copy_(weights := torch.tensor([[*ties, 3.4e38, -INF, NAN]], device=DEVICE))
    state, _ = step.update(state, {"w": None, "other": ones(1, 1)})
    assert_identical(state._current().weights(low_precision=True)[0], weights.to(dtype))


def test_triton_launches_twice_and_copies_no_gradient(launches, monkeypatch):
    monkeypatch.delattr(packed, "GradientRows")
    for leaves in (1, 20):
        step, grads = make_train_step(linear, ADAMW, "fp16"), [ones(3, 3).half() for _ in range(leaves)]
        state, _ = step.update(step.init(grads), grads)
        (group,) = state._current().flat_buffers
        assert Sources(group, grads).table[::2].tolist() == [grad.data_ptr() for grad in grads]
    assert launches == ["squares", "adam"] * 2


def test_triton_offsets_have_64_bits():
    """The last tile of a leaf of 2**33 values. Only that tile has memory behind it, so the others are left out."""
    leaf, far = Leaf((TILE,), (1,), torch.float32, torch.float32, False), 1 << 33
    job = triton_update.TritonUpdate(FlatGroup({0: leaf}, ("p",), ones().device), [3 * ones(TILE)], False)
    job.tiles.extents[0] = torch.tensor([-far // TILE, 0, far + TILE])
    job.sources.table[0] -= 4 * far
    assert job.sum_squares(ones().double()) == 9 * TILE


@dataclass(frozen=True)
class halved(optim.adamw):
    def apply(self, grad, param, slots, c):
        return super().apply(grad, param / 2, slots, c)


OTHERS = {
    "sgd": optim.sgd(0.1, momentum=0.9),
    "amsgrad": optim.adam(0.1, amsgrad=True),
    "a subclass": halved(0.1),
    "overlapping": optim.partition({"a": ("*", ADAMW), "b": ("*", ADAMW)}, overlap=True),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_chains_leave_the_triton_kernel_for_the_compiled_update(name, launches, monkeypatch):
    monkeypatch.setattr(packed, "compiled", lambda kernel, like: launches.append("compiled") or kernel)
    params, grads = ({"w": torch.randn(9, 37, device=DEVICE)} for _ in range(2))
    step, reference = (step_on(path, linear, OTHERS[name], "fp16") for path in ("compiled", "reference"))
    assert_close(*(snapshot(own.update(own.init(params), grads)) for own in (step, reference)))
    assert launches == ["squares", "compiled"]
    assert "update: compiled" in repr(step)


def test_triton_takes_its_share_of_a_mixed_state_and_none_without_jit(launches):
    spec = optim.partition({"adam": (["w", "double", "complex"], ADAMW), "sgd": (..., OTHERS["sgd"])})
    params = {"w": ones(3), "double": ones(3).double(), "complex": ones(3) * 1j, "b": ones(3)}
    step, eager = (make_train_step(linear, spec, jit=jit) for jit in ("auto", False))
    assert_close(*(snapshot(own.update(own.init(params), params)) for own in (step, eager)))
    assert launches == ["squares", "squares", "adam"]
    assert "update: the Triton kernel in 'adam'; elsewhere eager" in repr(step)


def test_triton_follows_no_address_of_a_tensor_subclass_or_of_lazy_zeros(launches):
    step = make_train_step(linear, ADAMW)
    state = step.init([ones(4), ones(2)])
    _, info = step.update(state, [ones(4).as_subclass(type("Subclass", (torch.Tensor,), {})), None])
    assert (info.grad_norm, launches) == (2, [])
    _, info = step.update(state, [ones(4), torch._efficientzerotensor(2, device=DEVICE)])
    assert (info.grad_norm, launches) == (2, ["squares", "adam"])


@pytest.mark.parametrize("broken", ["squares", "adam", "wrong maths", "does nothing"])
def test_a_triton_kernel_that_fails_its_check_warns_once_and_the_compiled_update_runs(broken, monkeypatch):
    launch = triton_update.TritonUpdate._launch

    def faulty(job, name, *arguments, **variant):
        if name == broken:
            raise RuntimeError("ptxas is missing")
        if not (broken == "does nothing" and name == "adam" and job.in_place):
            launch(job, name, *arguments, **variant | ({"DECOUPLED": False} if variant and "maths" in broken else {}))

    monkeypatch.setattr(triton_update.TritonUpdate, "_launch", faulty)
    monkeypatch.setattr(triton_check, "failure", functools.cache(triton_check.failure.__wrapped__))
    monkeypatch.setattr(packed, "compiled", lambda kernel, like: kernel)
    step, reference = (step_on(path, linear, ADAMW, "fp16", donate=True) for path in ("compiled", "reference"))
    grads = {"w": torch.randn(9, 37, device=DEVICE)}
    reason = "ptxas is missing" if broken in ("squares", "adam") else "results differ"
    with pytest.warns(UserWarning, match=f"failed its check.*{reason}"):
        found, _ = step.update(step.init(grads), grads)
    expected, _ = reference.update(reference.init(grads), grads)
    assert_close(snapshot(step.update(found, grads)), snapshot(reference.update(expected, grads)))
    assert "update: compiled, as asked; a Triton kernel failed its check" in repr(step)
