"""`ftrain.save` and `ftrain.load` beside plain safetensors, in time and memory.

    python -m benchmarks.checkpoint [megabytes [folder]]

The default is a state of 1,000 MB, in a temporary folder. Name a folder if that one is in memory and not on a disk.
"""

import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch

import ftrain

from .measure import in_new_process, peak_in_new_process, race, reset_peak, resident, show, show_machine
from .models import gpt_shapes

Runners = dict[str, Callable[[], object]]


def make_state(megabytes: float) -> ftrain.TrainState:
    """GPT-shaped, under AdamW in fp16, after one update: 12 bytes to save for each weight."""
    sizes = {width: sum(map(math.prod, gpt_shapes(width).values())) for width in range(8, 4097, 8)}
    width = min(sizes, key=lambda width: abs(12 * sizes[width] - 1e6 * megabytes))
    params = {name: 0.02 * torch.randn(shape) for name, shape in gpt_shapes(width).items()}
    step = ftrain.make_train_step(lambda params: None, ftrain.optim.adamw(), "fp16", jit=False, donate=True)
    return step.update(step.init(params), params)[0]


def named_tensors(state: ftrain.TrainState) -> dict[str, torch.Tensor]:
    """Views of the state's own memory."""
    return {"/".join(map(str, path)): leaf for path, leaf in zip(ftrain.tree.paths(state), ftrain.tree.leaves(state))}


def plain_save(tensors: dict[str, torch.Tensor], path: Path) -> None:
    """With ftrain's flushing: the file, the rename, then the folder."""
    temporary = path.with_suffix(".tmp")
    safetensors.torch.save_file(tensors, temporary)
    flush(temporary)
    temporary.replace(path)
    flush(path.parent)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def savers(state: ftrain.TrainState, folder: Path) -> Runners:
    tensors = named_tensors(state)
    return {
        "ftrain.save": lambda: ftrain.save(folder / "ftrain", state),
        "save_file, flushed": lambda: plain_save(tensors, folder / "plain"),
    }


def loaders(state: ftrain.TrainState, folder: Path) -> Runners:
    """Each ends with the values in memory of its own. By itself, `load_file` maps the file and reads nothing."""
    load_file, plain = safetensors.torch.load_file, folder / "plain"
    return {
        "ftrain.load": lambda: ftrain.load(folder / "ftrain", like=state),
        "load_file, then clone": lambda: {key: tensor.clone() for key, tensor in load_file(plain).items()},
        "load_file with pread": lambda: load_file(plain, backend="pread"),
    }


def measure(what: str, name: str, megabytes: float, folder: Path) -> float:
    """Of one call: its seconds, or its peak in MB over what the process held before."""
    state = make_state(megabytes)
    runner = (loaders if "load" in name else savers)(state, folder)[name]
    if "load" in name:
        with (folder / ("ftrain" if name.startswith("ftrain") else "plain")).open("rb") as file:
            while file.read(1 << 20):  # a virtual machine may have emptied its page cache
                pass
    reset_peak()
    before, start = resident(), time.perf_counter()
    result = runner()
    seconds = time.perf_counter() - start
    del result
    return seconds if what == "--time" else resident("VmHWM") - before


def pause_of_a_save(state: ftrain.TrainState, path: Path) -> float:
    """The seconds until `save(wait=False)` returns."""
    start = time.perf_counter()
    saving = ftrain.save(path, state, wait=False)
    seconds = time.perf_counter() - start
    saving.result()
    return seconds


def main(megabytes: float, folder: Path) -> None:
    """A run saves again and again, but loads once, into memory that is new to its process."""
    module, state = "benchmarks.checkpoint", make_state(megabytes)
    size = sum(tensor.nbytes for tensor in named_tensors(state).values()) / 1e6
    saves, names = race(savers(state, folder), rounds=5, calls=1), list(loaders(state, folder))
    pause = statistics.median(pause_of_a_save(state, folder / "ftrain") for _ in range(5))
    del state
    rounds = [[in_new_process(module, "--time", name, megabytes, folder) for name in names] for _ in range(3)]
    loads = dict(zip(names, map(statistics.median, zip(*rounds))))
    rows = []
    for times, states in ((saves, 1), (loads, 2)):  # a load has `like` and its result
        fastest = min(seconds for name, seconds in times.items() if not name.startswith("ftrain"))
        for name, seconds in times.items():
            peak = size + peak_in_new_process(module, "--memory", name, megabytes, folder)
            rows.append((name, f"{seconds:.3f}", f"{seconds / fastest:.2f}x", f"{peak / (states * size):.2f}x"))
    header = ("", "seconds", "time against safetensors", "peak memory against the states")
    show(f"A state of {size:.0f} MB. Loads come from the page cache.", header, rows)
    print(f"\nwait=False holds the loop for {pause:.3f} s, {pause / saves['ftrain.save']:.2f}x a blocking save.")


if __name__ == "__main__":
    if sys.argv[1:2] in (["--time"], ["--memory"]):
        print(measure(sys.argv[1], sys.argv[2], float(sys.argv[3]), Path(sys.argv[4])))
    else:
        show_machine()
        with tempfile.TemporaryDirectory(dir=sys.argv[2] if sys.argv[2:] else None) as temporary:
            main(float(sys.argv[1]) if sys.argv[1:] else 1000, Path(temporary))
