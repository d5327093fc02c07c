"""Reading, editing, copying, converting and saving narrow state.

Every release opens `format-3.safetensors`, which holds `stored_run()`: never write it again.
"""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import ftrain
from ftrain import optim, tree

from ..cases import assert_identical, squared
from .cases import WIDTHS, leaves, narrow_step, stored, updated

FILE = Path(__file__).with_name("format-3.safetensors")


def after_steps(step):
    return updated(step, step.init(leaves()), [leaves(), leaves()], scale=1.0)


def test_print_shows_the_bytes_that_are_held():
    state = after_steps(narrow_step())
    weights, slots = 3 * (4690 + 6144) + 4 * (4100 + 9), 2 * ((4690 + 6144 + 4100) * 33 / 32 + 4 * 9)
    assert f"weights {weights / 1024:.1f} KiB, slots {(slots + 1) / 1024:.1f} KiB" in repr(state)
    assert sum(tensor.nbytes for tensor in tree.leaves(stored(state))) == pytest.approx(weights + slots, abs=16)


COPIES = {
    "read": lambda step, state: (state.params, state.opt_state, state)[-1],
    "deepcopy": lambda step, state: copy.deepcopy(state),
    "pickle": lambda step, state: pickle.loads(pickle.dumps(state)),
    "map": lambda step, state: tree.map(torch.clone, state),
    "to": lambda step, state: state.to("cpu"),
    "init": lambda step, state: step.init(state),
    "through wide": lambda step, state: step.init(narrow_step(bits=(32, 32)).init(state)),
}


@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize("bits", WIDTHS)
def test_a_copy_goes_on_bit_for_bit(bits, how):
    step, history = narrow_step(bits=bits), [leaves()]
    state = after_steps(step)
    expected = stored(updated(step, state, history))
    assert_identical(stored(updated(narrow_step(bits=bits, donate=True), COPIES[how](step, state), history)), expected)
    assert how == "read" or assert_identical(stored(updated(step, state, history)), expected) is None


def test_edits_are_honoured_or_refused():
    step = narrow_step(bits=(16, 8))
    state = after_steps(step)
    state.params["a"].fill_(1.5)
    state.opt_state["default"]["exp_avg"]["b"].zero_()
    for _ in range(50):
        state = state.replace(params=state.params | {"a": state.params["a"] - 1e-4})  # 1/78 of the spacing
        state, _ = step.update(state, dict.fromkeys("absv"))
    assert state.params["a"].mean().item() == pytest.approx(1.495, abs=5e-4)
    assert not state.opt_state["default"]["exp_avg"]["b"].any()
    state.opt_state["default"]["exp_avg_sq"]["a"][0, 0] = -1
    with pytest.raises(ValueError, match=r"'a' in state.opt_state.*exp_avg_sq.*not negative"):
        step.update(state, leaves())


def shrunk(state):
    state.params["w"].mul_(0.999)
    state.opt_state["default"]["momentum_buffer"]["w"].mul_(0.999)
    return state.replace()


EDITS = {
    "in place": lambda step, state: shrunk(state),
    "after a map": lambda step, state: shrunk(tree.map(torch.clone, state)),
    "step.edit": lambda step, state: step.edit(state, lambda params: params["w"].mul_(0.999)),
}


@pytest.mark.parametrize("how", EDITS)
def test_small_edits_add_up_without_a_step_between_them(how):
    step, ones = narrow_step(optim.sgd(0.0, 0.9), (16, 16)), {"w": torch.ones(64, 64)}
    state, _ = step.update(step.init(ones), ones)
    for _ in range(50):
        state = EDITS[how](step, state)
    edited = [state.params["w"], state.opt_state["default"]["momentum_buffer"]["w"]][: 1 + (how != "step.edit")]
    assert [each.mean().item() for each in edited] == pytest.approx([0.999**50] * len(edited), abs=0.002)
    assert 0.88 < state.params["w"].min() < state.params["w"].max() < 1


def test_a_released_model_trains_grows_and_is_written_back():
    model, x = nn.Sequential(nn.Linear(64, 80)), torch.randn(2, 64)
    step = narrow_step(optim.adamw(0.01, no_decay=lambda path, leaf: not leaf.any()), loss=squared, donate=True)
    state = step.init(model)
    ftrain.release(state)
    state, _ = step(state, x)
    before = copy.deepcopy(state)
    with ftrain.bind(state), torch.autocast("cpu", torch.bfloat16):
        expected = model(x)
    assert_close(step.apply(state, lambda model: model(x)), expected)

    def grow(model):
        model[0].weight = nn.Parameter(torch.cat([model[0].weight, torch.zeros(8, 64)]))
        model[0].bias = nn.Parameter(torch.cat([model[0].bias, torch.zeros(8)]))

    state = step.edit(state, grow)
    moments = [each.opt_state["default"]["exp_avg"]["0.weight"] for each in (state, before)]
    assert_identical([moments[0][:80], state.params["0.weight"][:80]], [moments[1], before.params["0.weight"]])
    ftrain.write_back(state := step(state, x)[0])
    assert_identical(model[0].weight.detach(), state.params["0.weight"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bits", WIDTHS)
def test_a_resumed_run_is_bit_identical(bits, dtype, tmp_path):
    step, history = narrow_step(optim.ema(optim.adamw(0.01), 0.9), bits, dtype), [leaves(), leaves()]
    ftrain.save(tmp_path / "run", state := after_steps(step))
    resumed = ftrain.load(tmp_path / "run", step.init(leaves()))
    assert_identical(*(stored(updated(step, each, history, scale=1.0)) for each in (resumed, state)))


def test_the_file_is_narrow_and_any_reader_finds_the_weights(tmp_path):
    ftrain.save(tmp_path / "run", state := after_steps(narrow_step()))
    tensors = load_file(tmp_path / "run")
    assert_identical([tensors["a"], tensors["b"]], [state.params["a"].bfloat16(), state.params["b"].bfloat16()])
    assert sum(t.nbytes for key, t in tensors.items() if key.rpartition("/")[2] == "a") < 5.1 * 4690


@pytest.mark.parametrize("saved", [(32, 32), (24, 8), (16, 16)])
@pytest.mark.parametrize("loaded", [(32, 32), (24, 8), (16, 16)])
def test_widths_and_memory_formats_may_change(saved, loaded, tmp_path):
    ftrain.save(tmp_path / "run", state := after_steps(narrow_step(bits=saved)))
    step = narrow_step(bits=loaded)
    like = step.init(tree.map(torch.Tensor.contiguous, leaves()))
    for new in (ftrain.load(tmp_path / "run", like), step.init(state), step.update(state, dict.fromkeys("absv"))[0]):
        assert ("narrow" in repr(new)) == (loaded != (32, 32))
        assert_close(new.params, state.params, rtol={32: 0, 24: 2**-14, 16: 2**-7}[loaded[0]], atol=0)
        for slot in ("exp_avg", "exp_avg_sq"):
            a, b = (each.opt_state["default"][slot]["b"] for each in (new, state))
            assert (a - b).norm() <= {32: 0, 16: 0.004, 8: 0.02}[loaded[1]] * b.norm()


def test_only_weights_restarts_the_average_and_fills_a_frozen_leaf(tmp_path):
    ftrain.save(tmp_path / "run", state := after_steps(narrow_step()))
    step = narrow_step(optim.partition({"x": (..., optim.ema(optim.sgd(0.1), 0.9)), "y": ("b", optim.frozen())}))
    new = ftrain.load(tmp_path / "run", step.init(leaves()), only_weights=True)
    assert_identical([new.params, new.opt_state["x"]["ema.average"]["a"]], [state.params, state.params["a"]])


def test_a_weight_too_large_for_fp16_is_refused(tmp_path):
    large, step = {"a": torch.full((64, 64), 1e5)}, narrow_step(dtype=torch.float16)
    ftrain.save(tmp_path / "run", narrow_step().init(large))
    with pytest.raises(ValueError, match="'a' reaches 100000"):
        step.init(large)
    (edited := step.init({"a": torch.ones(64, 64)})).params["a"][0, 0] = 1e5
    with pytest.raises(ValueError, match=r"'a' in state.params reaches 100000"):
        step.update(edited, large)
    with pytest.raises(ValueError, match="'a' reaches 100000"):
        ftrain.load(tmp_path / "run", step.init({"a": torch.ones(64, 64)}))


def wave(frequency):
    return (torch.arange(65 * 64) * frequency).sin().view(65, 64).t()


def stored_run():
    step = narrow_step(optim.adam(0.01))
    return updated(step, step.init({"w": wave(1.0)}, seed=7), [{"w": wave(0.3)}])


def test_format_3_opens_and_holds_what_its_page_says():
    state = ftrain.load(FILE, narrow_step(optim.adam(0.01)).init({"w": wave(2.0)}))
    slots = state.opt_state["default"]
    assert_close(state.params["w"], wave(1.0) - 0.01 * wave(0.3) / (wave(0.3).abs() + 1e-8), rtol=0, atol=5e-5)
    assert_close(slots["exp_avg_sq"]["w"], 0.001 * wave(0.3) ** 2, rtol=0.2, atol=1e-8)
    assert (state.params["w"] != stored_run().params["w"]).float().mean() < 0.02  # the same noise, too

    with safe_open(FILE, "pt") as file:
        assert file.metadata()["ftrain.format"] == "3"
        codes, scales = (file.get_tensor(f"ftrain/{kind}/default/exp_avg/w") for kind in ("opt_state", "scales"))
    by_value = scales[0].repeat_interleave(128)[: 65 * 64].view(65, 64).t()
    assert_close(slots["exp_avg"]["w"], codes.sign() * ((codes.abs().float() + 5) / 132) ** 4 * by_value)
