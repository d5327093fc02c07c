"""Times a call on the host and on the device, in a process that can be stopped."""

import multiprocessing
import statistics
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeAlias

import torch

Runner: TypeAlias = Callable[[], Any]

_CYCLES_A_SECOND = 2e9
"""About a GPU's fastest clock. A slower one is only held for longer."""


class Timing(NamedTuple):
    """Median seconds a call."""

    wall: float
    """As in training, the host runs ahead: it waits for the device only after each burst of calls."""
    spread: float
    """The slowest burst less the fastest, as a share of `wall`."""
    host: float
    """Until the call returns, from an idle device."""
    device: float | None
    """The call's queued work, run with no wait for the host. None on a CPU."""
    is_bound: bool = False
    """Whether the device started before all the work was queued, so that `device` may include waits for the host."""


def measure(runner: Runner, device: str, burst: int, rounds: int) -> Timing:
    synchronize = torch.get_device_module(device).synchronize

    def seconds(calls: int, *, wait: bool) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            runner()
        if wait:
            synchronize()
        return (time.perf_counter() - start) / calls

    seconds(burst + rounds, wait=True)  # compiles, records CUDA graphs and fills the allocator's cache
    walls = [seconds(burst, wait=True) for _ in range(rounds)]
    wall, host = statistics.median(walls), statistics.median(seconds(1, wait=False) for _ in range(2 * rounds))
    timing = Timing(wall, (max(walls) - min(walls)) / wall, host, None)
    if device != "cuda":
        return timing
    times, were_early = zip(*(_on_device(runner, hold=2 * host + 0.005) for _ in range(rounds)))
    return timing._replace(device=statistics.median(times), is_bound=any(were_early))


def _on_device(runner: Runner, hold: float) -> tuple[float, bool]:
    """Keep the GPU spinning for `hold` seconds while the host queues a call, and time that call between two events.

    Also returns whether the GPU began too early, as it does if the call waits for it or overfills CUDA's launch queue.
    A profiler has no such limit, but it can leave the process's later launches slower.
    """
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    torch.cuda._sleep(int(hold * _CYCLES_A_SECOND))
    start.record()
    runner()
    end.record()
    was_early = start.query()
    torch.cuda.synchronize()
    return start.elapsed_time(end) / 1e3, was_early


class JobFailed(Exception):
    """A job raised an error, ended its process or ran out of time."""


class Worker:
    """Runs jobs in another process, and replaces it after a failure.

    A compilation can't be interrupted from inside its process, and a CUDA error spoils all later work there.
    """

    def __init__(self) -> None:
        self._running: tuple[Any, Connection] | None = None

    def run(self, job: Callable[[], Any], limit: float) -> Any:
        """Return the result of the picklable `job`. `limit` is in seconds, and includes starting the process."""
        if self._running is None:
            context = multiprocessing.get_context("spawn")
            pipe, end = context.Pipe()
            process = context.Process(target=_serve, args=(end,))
            process.start()
            end.close()
            self._running = process, pipe
        _, pipe = self._running
        try:
            pipe.send(job)
            problem, result = pipe.recv() if pipe.poll(limit) else (f"stopped after {limit:.0f} s", None)
        except (EOFError, ConnectionError):
            problem, result = "failed: its process died", None
        if problem:
            self.close()
            raise JobFailed(problem)
        return result

    def close(self) -> None:
        if self._running:
            (process, pipe), self._running = self._running, None
            pipe.close()
            process.join(2)  # an idle worker ends by itself, and cleans up after the compiler
            process.kill()
            process.join()


def _serve(pipe: Connection) -> None:
    while True:
        try:
            job = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((None, job()))
        except Exception as error:
            traceback.print_exc()
            first_line = str(error).strip().partition("\n")[0]
            pipe.send((f"failed: {type(error).__name__}: {first_line}", None))
