"""What a GPU would run. Triton compiles each launch of a real update, for a stand-in driver that launches nothing."""

import re
import subprocess
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from ftrain import make_train_step, optim
from ftrain._state.flat_group import BLOCK, FlatGroup, Leaf
from ftrain._update import packed
from ftrain._update.triton import check as triton_check
from ftrain._update.triton.tables import TILE, tiles_of

from ..cases import PRECISIONS, linear

triton = pytest.importorskip("triton")
triton_kernels = pytest.importorskip("ftrain._update.triton.kernels")
pytestmark = pytest.mark.skipif(triton_kernels.INTERPRETED, reason="Triton's interpreter compiles nothing")


@pytest.fixture(params=[80, 90], ids=["sm_80", "sm_90"])
def binaries(request, monkeypatch, tmp_path_factory):
    """For each kernel, the binary of each launch."""
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{request.param}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", request.param, 32),
    )
    found = {"squares": [], "adam": []}

    def compile_only(name, run, *arguments, **options):
        found[name].append(run(*arguments, **options | {"warmup": True}))

    def check(*arguments):
        triton_check._agrees(*arguments)  # for its launches: it has no results to compare

    for name in found:
        kernel = getattr(triton_kernels, name)
        monkeypatch.setattr(kernel, "run", partial(compile_only, name, kernel.run))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    monkeypatch.setattr("triton.runtime.jit.driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(triton_kernels, "INTERPRETED", True)  # so that CPU tensors will do
    monkeypatch.setattr(packed, "serves", lambda group: True)
    monkeypatch.setattr(triton_check, "failure", check)
    return SimpleNamespace(architecture=request.param, **found)


def inspect(binary, tmp_path, option):
    (tmp_path / "kernel.cubin").write_bytes(binary.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, option, tmp_path / "kernel.cubin"]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("precision", PRECISIONS)
def test_triton_compiles_once_with_128_bit_accesses_and_no_spills(precision, binaries, tmp_path):
    for donate, size in ((False, 1), (True, TILE + 1)):
        step = make_train_step(linear, optim.adamw(), precision, donate=donate)
        state = step.init([torch.ones(size, 16), torch.ones(2, 2)])
        for dtype in (torch.float16, torch.float32):
            state, _ = step.update(state, [torch.ones(size, 16, dtype=dtype), None], hyper={"lr": 1 / size})
    # The binary that was checked serves every later launch: pure or donated, of any size, on any gradients.
    (squares,), (adam,) = ({id(binary): binary for binary in own}.values() for own in (binaries.squares, binaries.adam))

    for binary, packed_loads, packed_stores in ((squares, 0, 0), (adam, 12, 12 if precision == "fp32" else 14)):
        assert f".target sm_{binaries.architecture}" in binary.asm["ptx"]
        usage = dict(re.findall(r"(REG|STACK|LOCAL):(\d+)", inspect(binary, tmp_path, "-res-usage")))
        assert (usage["STACK"], usage["LOCAL"]) == ("0", "0")
        assert int(usage["REG"]) <= 80

        # In bytes a value. A whole tile of each kind of gradient (2, 2 and 4 bytes) has its own wide loads.
        code, values_a_thread = inspect(binary, tmp_path, "-sass"), TILE // (32 * binary.metadata.num_warps)
        loads, stores = (re.findall(rf"\b{operation}\.\S*", code) for operation in ("LDG", "STG"))
        assert 16 * sum(".128" in load for load in loads) == values_a_thread * (8 + packed_loads)
        assert 16 * sum(".128" in store for store in stores) == values_a_thread * packed_stores
        assert sum(".128" not in store for store in stores) == (binary is squares)
        assert not re.search(r"\b(ATOM\w*|RED|LDL|STL)\b", code)
        # Of all that is worked out in 64 bits, only the number of values in a tile is narrowed.
        assert len(re.findall(r"arith\.trunci .*i64>? to", binary.asm["ttir"])) == 1


def test_tritons_tables_reach_past_32_bits():
    size, count = (1 << 32) + 1, (1 << 32) // TILE + 1
    leaf = Leaf((size,), (1,), torch.float32, torch.float32, False)
    tiles = tiles_of(FlatGroup({0: leaf, 1: leaf}, ("p",), torch.device("cpu")))
    assert tiles.extents.tolist() == [[0, 0, size], [count, (1 << 32) + BLOCK, size]]
    assert tiles.tile_leaves.bincount().tolist() == [count, count]
