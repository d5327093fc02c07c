"""Timing, memory and tables."""

import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch


def race(runners: Mapping[str, Callable[[], object]], rounds: int = 7, calls: int = 5) -> dict[str, float]:
    """Each runner's median seconds a call. They take turns, so that a busy spell on the machine hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for runner in runners.values():
        for _ in range(3):
            runner()
    for _ in range(rounds):
        for name, runner in runners.items():
            runner()
            for _ in range(calls):
                start = time.perf_counter()
                runner()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(own) for name, own in times.items()}


def resident(field: str = "VmRSS") -> float:
    """This process's memory in MB, now or with `"VmHWM"` at its peak. Linux only."""
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def in_new_process(module: str, *arguments: object, **environment: str) -> float:
    """The number that `python -m module arguments` prints last."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    output = subprocess.run(command, env=os.environ | environment, check=True, stdout=subprocess.PIPE, text=True)
    return float(output.stdout.split()[-1])


def peak_in_new_process(module: str, *arguments: object) -> float:
    """glibc is told to return large blocks at once, so that the figure is what is live and not what malloc kept."""
    return in_new_process(module, *arguments, MALLOC_MMAP_THRESHOLD_="65536")


def show(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def show_machine() -> None:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = found[1] if found else platform.processor()
    vectors = torch.backends.cpu.get_cpu_capability()
    print(f"{cpu} ({vectors}), {torch.get_num_threads()} threads, torch {torch.__version__}")
