"""Peak memory through `init` and `load` of a model built on the meta device: two ranks under FSDP2, and one process."""

import gc
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import ftrain
from ftrain import make_train_step, optim

from .measure import peak_in_new_process, reset_peak, resident, show, show_machine
from .models import Transformer, next_token_loss
from .ranks import WIDTH, by_layer, on_two_ranks

LAYERS = {"warm-up": 1, "state": 12}
STEP = make_train_step(next_token_loss, optim.adamw(), donate=True)


def resumed(path: Path, mesh: DeviceMesh | None) -> ftrain.TrainState:
    with torch.device("meta"):
        model = Transformer(WIDTH, layers=LAYERS[path.name])
    return ftrain.load(path, like=STEP.init(model if mesh is None else by_layer(model, mesh)))


def peak_memory(folder: Path, mesh: DeviceMesh | None) -> float:
    """In MB, above what the process held before. A smaller run, thrown away, has loaded the libraries."""
    resumed(folder / "warm-up", mesh)
    gc.collect()
    before = resident()
    reset_peak()
    resumed(folder / "state", mesh)
    return resident("VmHWM") - before


def on_a_rank(folder: Path) -> None:
    peak = torch.tensor(peak_memory(folder, init_device_mesh("cpu", (2,))))
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if not dist.get_rank():
        print(peak.item())
    dist.barrier()
    dist.destroy_process_group()


def main(folder: Path) -> None:
    for name, layers in LAYERS.items():
        ftrain.save(folder / name, STEP.init(Transformer(WIDTH, layers=layers)))
    alone = peak_in_new_process(__spec__.name, folder)
    (each,) = on_two_ranks(str(folder), __spec__.name, MALLOC_MMAP_THRESHOLD_="65536")
    rows = [(name, f"{peak:.0f}", f"{peak / alone:.2f}x") for name, peak in (("one process", alone), ("a rank", each))]
    show(f"A state of {(folder / 'state').stat().st_size / 1e6:.0f} MB", ("", "peak MB", "of one process's"), rows)


if __name__ == "__main__":
    if "RANK" in os.environ:
        on_a_rank(Path(sys.argv[1]))
    elif len(sys.argv) > 1:
        print(peak_memory(Path(sys.argv[1]), None))
    else:
        show_machine()
        with tempfile.TemporaryDirectory() as temporary:
            main(Path(temporary))
