"""What every optimizer must do. The rows are in the `rows_*` files."""

import functools
import pickle

import pytest
import torch
from torch.testing import assert_close

from ftrain import make_train_step, optim, tree

from ..cases import NAN, assert_identical, snapshot, step_on, trained
from . import rows_classic, rows_core, rows_modern, rows_parts, rows_wrappers
from .table import first_weights, loss

CASES = rows_core.CASES + rows_classic.CASES + rows_modern.CASES + rows_parts.CASES + rows_wrappers.CASES
pytestmark = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def reaches_late(case, i):
    return not case.late or i % 3 == 2


def run(step, case, steps, dtype=torch.float32):
    state = step.init(first_weights(case, dtype))
    for i in range(steps):
        state, info = step(state, i, reaches_late(case, i))
        assert info.applied
    return state


def by_oracle(case):
    return _by_oracle(next(k for k, row in enumerate(CASES) if row is case))


@functools.cache
def _by_oracle(row):
    case = CASES[row]
    params = {name: weight.requires_grad_() for name, weight in first_weights(case, torch.float64).items()}
    optimizer = case.oracle(params)
    for i in range(50):

        @torch.enable_grad()
        def closure(i=i):
            for param in params.values():
                param.grad = None
            value = loss(params, i, reaches_late(case, i))
            value.backward()
            return value.detach()

        optimizer.step(closure)
    first = first_weights(case, torch.float64)
    assert all((params[name] - first[name]).abs().max() > 20 * case.tolerance for name in params)
    return params


def test_50_steps_match_the_oracle(case):
    state = run(make_train_step(loss, case.spec, jit=False), case, 50, torch.float64)
    assert_close(state.params, by_oracle(case), rtol=0, atol=case.tolerance)


def test_the_protocol_matches_the_oracle_or_refuses(case):
    params = first_weights(case, torch.float64)

    def train(params):
        opt_state = case.spec.init(params)
        for i in range(50):
            leaves = {name: param.detach().requires_grad_() for name, param in params.items()}
            grads = torch.autograd.grad(loss(leaves, i, reaches_late(case, i)), [*leaves.values()], allow_unused=True)
            updates, opt_state = case.spec.update(dict(zip(leaves, grads)), opt_state, params)
            params = optim.apply_updates(params, updates)
        return params

    if case.needs_loss:
        with pytest.raises((TypeError, ValueError), match=r"whole step|make_train_step"):
            train(params)
    else:
        assert_close(train(params), by_oracle(case), rtol=0, atol=case.tolerance)


def test_fused_equals_the_reference_in_fp16(case):
    """Both start each step from the same state, so that a rounding of the half copy can't grow.

    Every leaf is made a matrix. Vectors have no half copy, so they would need a second kernel for each row.
    """
    reference, fused = (
        step_on(path, loss, case.spec, "fp16", loss_scale=8.0, donate=True) for path in ("reference", "compiled")
    )
    state = reference.init(tree.map(torch.atleast_2d, first_weights(case, torch.float32)))
    for i in range(7):
        got, _ = fused(tree.map(torch.clone, state), i, reaches_late(case, i))
        state, info = reference(state, i, reaches_late(case, i))
        assert info.applied
        assert_close(tree.leaves(got), tree.leaves(state), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_skip_and_a_toggle_leave_it_bit_identical(case, precision):
    step = make_train_step(loss, case.spec, precision, jit=False)
    before = run(step, case, 4)
    kept = snapshot(trained(before))
    skipped, info = step(before, NAN)
    assert info.found_inf
    for after in (skipped, step(before, 4, active=[])[0], step(before, 4, active={"default": torch.tensor(False)})[0]):
        assert_identical(trained(after), kept)
    assert_identical(trained(step(skipped, 4)[0]), trained(step(before, 4)[0]))
    assert_identical(trained(before), kept)


def test_an_unreached_leaf_is_left_alone_or_stepped_on_zeros(case):
    def of_late(state):
        return [leaf for path, leaf in zip(*tree.flatten_with_path(trained(state))[:2]) if "late" in path]

    step = make_train_step(loss, case.spec, jit=False)
    before = run(step, case, 3)
    after, _ = step(before, 3, False)
    assert after.opt_state["default"]["step"]["late"] == before.opt_state["default"]["step"]["late"]
    if not case.moves_unreached:
        assert_identical(of_late(after), of_late(before))
    flat = lambda params, i: loss(params, i, False) + 0 * params["late"].sum()
    zeroed = make_train_step(loss, case.spec, jit=False, unused="zero")(before, 3, False)[0]
    assert_identical(trained(zeroed), trained(make_train_step(flat, case.spec, jit=False)(before, 3)[0]))
    assert all(leaf.isfinite().all() for leaf in zeroed.params.values())


def test_it_works_in_a_partition_and_obeys_hyper(case):
    spec = optim.partition({"other": ("other", optim.sgd(0.5)), "case": (..., case.spec)})
    both = lambda p, i: loss({name: p[name] for name, _ in case.shapes}, i) + p["other"].sum()
    together, alone = make_train_step(both, spec, jit=False), make_train_step(loss, case.spec, jit=False)
    params = first_weights(case, torch.float32)
    states = [together.init(params | {"other": torch.ones(2)}), alone.init(params), alone.init(params)]
    for i in range(3):
        states[2], info = alone(states[2], i)
        hyper = {"lr": info.lr / 2}
        states[:2] = together(states[0], i, hyper={"case": hyper})[0], alone(states[1], i, hyper=hyper)[0]
    assert_close(states[0].params, states[1].params | {"other": torch.full((2,), -0.5)})
    assert not torch.equal(states[1].params["w"], states[2].params["w"])


def test_the_spec_and_its_state_pickle(case):
    step = make_train_step(loss, case.spec, jit=False)
    state = run(step, case, 4)
    spec, twin = pickle.loads(pickle.dumps((case.spec, state)))
    assert repr(spec) == repr(case.spec)
    assert_identical(make_train_step(loss, spec, jit=False)(twin, 4), step(state, 4))


def test_it_reads_no_value_unless_it_says_so(case):
    step = make_train_step(loss, case.spec, jit=False)
    state = run(step, case, 1).to("meta")
    if case.on_host:
        with pytest.raises((RuntimeError, NotImplementedError), match=r"(?i)meta"):
            step(state, 1)
    else:
        assert step(state, 1)[1].applied.is_meta
