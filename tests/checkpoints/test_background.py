"""Saves beside a running loop, and readers beside a writer."""

import threading

import pytest
import torch

import ftrain
from ftrain import make_train_step, optim
from ftrain._checkpoint import atomic, container

from ..cases import run_python

STEP = make_train_step(lambda w: w.sum(), optim.sgd(1.0), donate=True, jit=False)


def after(steps):
    state = STEP.init(torch.zeros(300))
    for _ in range(steps):
        state, _ = STEP(state)
    return state


def test_a_save_of_a_state_that_is_donated_meanwhile_writes_nothing(tmp_path, monkeypatch):
    state, chunks, successors = after(1), container.chunks, []
    ftrain.save(tmp_path / "run", after(0))
    monkeypatch.setattr(container, "chunks", lambda t: (successors or successors.append(STEP(state)), chunks(t))[1])
    with pytest.raises(RuntimeError, match=r"donated to a step while save was reading it.*wait=False"):
        ftrain.save(tmp_path / "run", state)
    assert ftrain.load(tmp_path / "run", after(0)).step == 0


def test_a_donation_after_the_state_was_read_is_no_error(tmp_path, monkeypatch):
    state, successors = after(1), []
    monkeypatch.setattr(atomic, "_sync_folder", lambda folder: successors.append(STEP(state)))
    ftrain.save(tmp_path / "run", state)
    assert (len(successors), ftrain.load(tmp_path / "run", after(0)).step) == (1, 1)


def test_a_save_that_does_not_wait_holds_what_it_was_given(tmp_path, monkeypatch):
    go_on, sweep = threading.Event(), atomic._sweep
    monkeypatch.setattr(atomic, "_sweep", lambda folder: go_on.wait(30) and sweep(folder))
    state, extra, checkpoints = after(1), {"seen": torch.ones(2), "log": [1]}, ftrain.Checkpoints(tmp_path, keep=1)
    first = checkpoints.save(state, extra=extra, wait=False)
    state, _ = STEP(state)
    extra["seen"].zero_(), extra["log"].clear()
    assert not first.done()
    go_on.set()
    saved = ftrain.load_extra(checkpoints.latest())
    assert (saved["seen"].tolist(), saved["log"]) == ([1, 1], [1])
    assert (ftrain.load(first.result(), state).params == -1).all()
    assert [checkpoints.save(state, wait=False).result()] == list(tmp_path.iterdir())


def test_a_failure_is_raised_once_and_the_next_save_goes_ahead(tmp_path):
    (tmp_path / "file").touch()
    assert isinstance(ftrain.save(tmp_path / "file" / "run", after(0), wait=False).exception(), OSError)
    ftrain.save(tmp_path / "file" / "run", after(0), wait=False)
    with pytest.raises(OSError, match="earlier save with wait=False"):
        ftrain.save(tmp_path / "run", after(2))
    assert ftrain.load(tmp_path / "run", after(0)).step == 2
    ftrain.save(tmp_path / "run", after(0))


def test_python_waits_for_a_save_at_exit_and_reports_a_failure(tmp_path):
    code = """
        import time, torch, ftrain
        from ftrain._checkpoint import atomic
        atomic._sweep = lambda folder: time.sleep(0.3)
        state = ftrain.make_train_step(lambda w: w.sum(), ftrain.optim.sgd(1.0)).init(torch.ones(300))
        ftrain.save("run", state, wait=False)
        ftrain.save("run/inside", state, wait=False)
    """
    assert "A save with wait=False failed" in run_python(code, cwd=tmp_path).stderr
    assert (ftrain.load(tmp_path / "run", after(0)).params == 1).all()


def test_latest_passes_over_damaged_tensors(tmp_path):
    checkpoints = ftrain.Checkpoints(tmp_path)
    good, bad = checkpoints.save(after(1)), checkpoints.save(after(2))
    bad.write_bytes(bad.read_bytes()[:-1] + b"\1")
    with pytest.warns(UserWarning, match="checksum fails"):
        assert checkpoints.latest() == good


def test_the_latest_file_loads_after_another_process_has_pruned_it(tmp_path):
    checkpoints = ftrain.Checkpoints(tmp_path)
    checkpoints.save(after(1), extra="first")
    path, later = checkpoints.latest(), checkpoints.save(after(2))
    path.unlink()
    assert (ftrain.load(path, after(0)).step, ftrain.load_extra(path)) == (1, "first")
    later.unlink()
    with pytest.raises(FileNotFoundError):  # no later checkpoint has taken its place
        ftrain.load_extra(path)


def test_latest_looks_again_if_a_file_is_pruned_under_it(tmp_path, monkeypatch):
    checkpoints, files = ftrain.Checkpoints(tmp_path, keep=1), ftrain.Checkpoints._files
    checkpoints.save(after(1))

    def listed_and_pruned(self):
        monkeypatch.undo()
        return (files(self), checkpoints.save(after(2)))[0]

    monkeypatch.setattr(ftrain.Checkpoints, "_files", listed_and_pruned)
    assert checkpoints.latest().name == "step-00000002.safetensors"
