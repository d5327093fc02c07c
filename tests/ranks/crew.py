"""Real processes on loopback, which stay up from test to test, since starting one takes seconds."""

import multiprocessing
import os
import time
import traceback
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

LIMIT = 120
"""Seconds, for one task."""


class Crew:
    def __init__(self, size, folder):
        context, self.size = multiprocessing.get_context("spawn"), size
        self.pipes, ends = zip(*(context.Pipe() for _ in range(size)))
        arguments = [(rank, size, folder / "rendezvous", end) for rank, end in enumerate(ends)]
        self.processes = [context.Process(target=_work, args=own, daemon=True) for own in arguments]
        for process, end in zip(self.processes, ends):
            process.start()
            end.close()
        self.is_sound = True

    def attempt(self, task, *args):
        """Each rank's `(failed, result)` of `task(mesh, *args)`. A rank that doesn't answer in time fails the test."""
        for pipe in self.pipes:
            pipe.send((task, args))
        deadline, answers = time.monotonic() + LIMIT, []
        for rank, pipe in enumerate(self.pipes):
            self.is_sound = False
            assert pipe.poll(max(0, deadline - time.monotonic())), f"rank {rank} hangs, after {answers}"
            try:
                answers.append(pipe.recv())
            except (EOFError, ConnectionError):
                answers.append((True, "died"))
            if answers[-1][0]:
                deadline = min(deadline, time.monotonic() + 30)
        self.is_sound = not any(failed for failed, _ in answers)
        return answers

    def run(self, task, *args):
        answers = self.attempt(task, *args)
        assert self.is_sound, "\n".join(f"rank {k}: {text}" for k, (failed, text) in enumerate(answers) if failed)
        return [result for _, result in answers]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


def _work(rank, size, rendezvous, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rendezvous.as_uri(), timedelta(seconds=LIMIT), size, rank)
    mesh = dist.device_mesh.init_device_mesh("cpu", (size,))
    warnings.simplefilter("error", UserWarning)
    warnings.filterwarnings("ignore", "DTensor random operators")
    while True:
        task, args = pipe.recv()
        torch.manual_seed(0)
        try:
            pipe.send((False, task(mesh, *args)))
        except BaseException:
            pipe.send((True, traceback.format_exc()))
