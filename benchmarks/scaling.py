"""How the update's time, its compile time and the memory of a run grow."""

import statistics
import sys
import tempfile
import time

import torch

from ftrain import make_train_step, optim

from .measure import in_new_process, race, resident, show, show_machine
from .models import small_shapes
from .updaters import ftrain_update


def first_update_seconds(leaves: int) -> float:
    """With an empty disk cache for kernels. Another rule goes first, to take the compiler's own start-up."""
    ftrain_update(small_shapes(2), optim.sgd(0.1), jit="update", donate=True)()
    run = ftrain_update(small_shapes(leaves), jit="update", donate=True)
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def compile_times() -> None:
    def once(leaves: int) -> float:
        with tempfile.TemporaryDirectory() as cache:
            return in_new_process(__spec__.name, leaves, TORCHINDUCTOR_CACHE_DIR=cache)

    times = {leaves: statistics.median(once(leaves) for _ in range(3)) for leaves in (150, 5000)}
    rows = [(leaves, f"{seconds:.2f}", f"{seconds / times[150]:.2f}x") for leaves, seconds in times.items()]
    show("The first update, which compiles", ("leaves", "seconds", "ratio"), rows)


def growth() -> None:
    pairs = {
        "500 to 5,000 small leaves": (small_shapes(500), small_shapes(5000)),
        "20M to 200M values, in 50 leaves": tuple({f"w{i}": (n, 1000) for i in range(50)} for n in (400, 4000)),
        "2M to 20M values, in 50 leaves": tuple({f"w{i}": (n, 1000) for i in range(50)} for n in (40, 400)),
    }
    rows = []
    for name, pair in pairs.items():
        runners = {str(k): ftrain_update(shapes, jit="update", donate=True) for k, shapes in enumerate(pair)}
        small, large = race(runners).values()
        rows.append((name, f"{1e3 * small:.2f}", f"{1e3 * large:.2f}", f"{large / small:.1f}x"))
    show("Ten times the size", ("from, to", "ms", "ms", "ratio"), rows)


def drift() -> None:
    rows = []
    for donate in (False, True):
        model, x = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.BatchNorm1d(512)), torch.randn(4, 512)
        step = make_train_step(lambda m, x: m(x).float().square().mean(), optim.adamw(), "fp16", donate=donate)
        state, marks = step.init(model), []
        for steps in (100, 1000):
            for _ in range(steps):
                state, _ = step(state, x)
            marks.append(resident())
        rows.append(("donated" if donate else "pure", *(f"{mark:.1f}" for mark in marks)))
    show("Resident memory of an fp16 run with a 3 MB state", ("step", "MB after 100 steps", "1,000 steps later"), rows)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(first_update_seconds(int(sys.argv[1])))
    else:
        show_machine()
        drift()
        growth()
        compile_times()
