"""Saves that don't wait: one thread writes a copy of the state, while the loop goes on."""

import atexit
import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from .._base.modes import step_modes
from .._base.tensors import CPU
from .._state.pool import Pool
from .container import Source


class Saving(Future[Path]):
    """A future that knows whether anybody has asked how it ended."""

    is_collected = False

    def result(self, timeout: float | None = None) -> Path:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error, self.is_collected = super().exception(timeout), True
        return error


_lock = threading.RLock()
_writer: threading.Thread | None = None
_failed: list[Saving] = []


def on_host(sources: Mapping[str, Source]) -> dict[str, Source]:
    """The same sources, as copies in host memory. They are produced in the order of `sources`."""
    pool, copies = Pool(), {}
    for key, source in sources.items():
        tensor = source.produce()
        copy = pool.empty((1, tensor.numel()), tensor.dtype, CPU, keep=0).view(tensor.shape).copy_(tensor.detach())
        copies[key] = source._replace(produce=partial(Tensor.detach, copy))
    return copies


def start(write: Callable[[], Path]) -> Future[Path]:
    """Run `write` in a thread, which Python waits for at exit."""
    global _writer
    saving = Saving()
    saving.set_running_or_notify_cancel()

    def run(jobs: list[Callable[[], Path]]) -> None:
        try:
            with step_modes(), torch.no_grad():
                path = jobs.pop()()
        except BaseException as error:
            _failed.append(saving)
            saving.set_exception(error)
        else:
            saving.set_result(path)

    with _lock:
        wait_for_writer()
        if threading.main_thread().is_alive():
            _writer = threading.Thread(target=run, args=([write],), name="ftrain-save", daemon=False)
            _writer.start()
        else:  # Python is exiting, and would not wait
            run([write])
    return saving


def wait_for_writer() -> None:
    if (writer := _writer) and writer is not threading.current_thread():
        writer.join()


def raise_uncollected(but: Future[Path] | None) -> None:
    """Raise the error of an earlier save that failed unseen. The save `but` has just been started."""
    for saving in [each for each in _failed if each is not but]:
        _failed.remove(saving)
        if not saving.is_collected and (error := saving.exception()):
            error.add_note("This is the error of an earlier save with wait=False. The present save has gone ahead.")
            raise error


@atexit.register
def _report_uncollected() -> None:
    for saving in _failed:
        if not saving.is_collected:
            logging.getLogger("ftrain").error("A save with wait=False failed.", exc_info=saving.exception())
