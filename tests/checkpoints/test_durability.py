"""Real kills, a full disk and writers side by side: the old checkpoint or the new one is always whole."""

import errno
import os
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

import ftrain
from ftrain._checkpoint import atomic, container

pytest.importorskip("resource", reason="needs fork, signals and limits")
from .writer import advanced, first_state


class Writer:
    def __init__(self):
        command, root = [sys.executable, "-m", f"{__package__}.writer"], Path(__file__).parents[2]
        self.process = subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def start(self, task, argument, path):
        print(task, argument, path, file=self.process.stdin, flush=True)

    def exit_code(self):
        return int(self.process.stdout.readline())

    def child(self):
        """The id of the forked writer, once it has come to where it was to stop."""
        pid = int(self.process.stdout.readline())
        assert pid > 255, "that is its exit code: it never stopped"
        return pid


@pytest.fixture(scope="module")
def writer():
    own = Writer()
    with own.process:
        yield own


@pytest.fixture
def old(path):
    """The state at `path`, after one step. The writer's has had two."""
    state = advanced(first_state())
    ftrain.save(path, state)
    return state


def steps_in(path):
    state = ftrain.load(path, like=first_state())
    assert all((weight == -state.step).all() for weight in state.params.values())
    return int(state.step)


def names(path):
    return sorted(own.name for own in path.parent.iterdir())


@pytest.mark.parametrize(
    ("before", "call", "steps"),
    [("chunks", 1, 1), ("chunks", 18, 1), ("fsync", 1, 1), ("replace", 1, 1), ("fsync", 2, 2)],
)
def test_killed_at_each_stage(writer, path, old, before, call, steps):
    writer.start(before, call, path)
    os.kill(writer.child(), signal.SIGKILL)
    assert writer.exit_code() == -signal.SIGKILL
    assert steps_in(path) == steps
    assert len(names(path)) == (2 if steps == 1 else 1)
    ftrain.save(path, old)
    assert names(path) == [path.name]


@pytest.mark.parametrize("delay", [0.0, 0.002, 0.005, 0.011, 0.023, 0.047])
def test_killed_at_any_moment(writer, path, delay):
    writer.start("loop", 0, path)
    child = writer.child()
    try:
        assert steps_in(path) >= 3  # while it is being replaced
        time.sleep(delay)
    finally:
        os.kill(child, signal.SIGKILL)
        assert writer.exit_code() == -signal.SIGKILL
    assert steps_in(path) - steps_in(ftrain.Checkpoints(path.parent).latest()) in (0, 1)


@pytest.mark.parametrize("share", [0.0, 0.5, 1.0])
def test_a_full_disk(writer, path, old, share):
    writer.start("limit", int(share * (path.stat().st_size - 1)), path)
    assert writer.exit_code() == errno.EFBIG
    assert (steps_in(path), names(path)) == (1, [path.name])


def test_a_live_writers_temporary_is_left_alone(writer, path, old):
    writer.start("replace", 1, path)
    child = writer.child()
    try:
        (temporary,) = path.parent.glob(".*")
        os.utime(temporary, (0, 0))
        ftrain.save(path, old)
    finally:
        os.kill(child, signal.SIGUSR1)
        assert writer.exit_code() == 0
    assert (steps_in(path), names(path)) == (2, [path.name])


def test_only_abandoned_temporaries_are_swept(path, old):
    elsewhere = [path.with_name(f".ftrain-00000000-{k:016}.tmp") for k in range(2)]
    users = [path.with_name(name) for name in (".ftrain-notes.tmp", f"{path.name}.tmp")]
    for own in elsewhere + users:
        own.touch()
    for own in elsewhere[1:] + users:
        os.utime(own, (0, 0))
    ftrain.save(path, old)
    assert set(path.parent.iterdir()) == {path, elsewhere[0], *users}


def test_a_file_system_without_locks(path, old, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(atomic.fcntl, "flock", refuse)
    with atomic.replacing(path.with_name("other")) as file:
        ftrain.save(path, advanced(old))
        file.write(b"whole")
    assert (steps_in(path), path.with_name("other").read_bytes()) == (2, b"whole")


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [(container, "chunks", KeyboardInterrupt()), (os, "fsync", OSError(errno.ENOSPC, "full"))],
)
def test_a_ctrl_c_or_a_late_error(path, old, monkeypatch, owner, name, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(owner, name, fail)
    with pytest.raises(type(error)):
        ftrain.save(path, advanced(old))
    assert (steps_in(path), names(path)) == (1, [path.name])


@pytest.mark.skipif(sys.platform != "linux", reason="macOS flushes with another call")
def test_all_is_flushed_in_order(tmp_path, monkeypatch):
    path, flushed = tmp_path / "a" / "b" / "run", []
    monkeypatch.setattr(os, "fsync", lambda fd: flushed.append((os.fstat(fd), path.exists())))
    ftrain.save(path, first_state())
    expected = [(tmp_path / "a", False), (tmp_path, False), (path, False), (path.parent, True)]
    assert [(own.st_ino, exists) for own, exists in flushed] == [(own.stat().st_ino, is_) for own, is_ in expected]
    assert flushed[2][0].st_size == path.stat().st_size


def test_the_umask_then_the_old_files_mode(path):
    before = os.umask(0o027)
    try:
        ftrain.save(path, first_state())
    finally:
        os.umask(before)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    path.chmod(0o600)
    ftrain.save(path, first_state())
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_link_is_followed_and_a_pipe_is_not_replaced(path, old):
    link, pipe = path.with_name("link"), path.with_name("pipe")
    link.symlink_to(path)
    ftrain.save(link, advanced(old))
    assert link.is_symlink()
    assert steps_in(path) == 2
    os.mkfifo(pipe)
    with pytest.raises(ValueError, match="not a regular file"):
        ftrain.save(pipe, old)


def test_home_spaces_accents_long_names_and_missing_parents(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    name = f"mes essais [1]/été/{'x' * 250}"
    ftrain.save(f"~/{name}", advanced(first_state()))
    assert steps_in(tmp_path / name) == steps_in(Path("~", name)) == 1


def test_a_save_as_python_exits(path):
    own = Writer()
    with own.process:
        own.start("exit", 0, path)
    assert steps_in(path) == 2
