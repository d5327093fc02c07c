"""`Checkpoints`: a folder of checkpoint files, named by step."""

import re
from pathlib import Path
from typing import Any

from .._base.errors import listing, warn
from .._base.numbers import is_integer
from .._state.train_state import TrainState
from .container import DamagedError, opened
from .files import PathLike, local_path, save, to_save

_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})\.safetensors")


class Checkpoints:
    """Manages a run's folder of checkpoints, `step-00000100.safetensors` and so on. It caches nothing.

    Args:
        folder: Created at the first save. Files with other names are left alone.
        keep: How many checkpoints to keep, or None for all. An old one is deleted only when the new one is on disk.

    >>> step = make_train_step(lambda p, x: (p["w"] * x).sum(), optim.sgd(0.5))
    >>> state, checkpoints = step.init({"w": torch.ones(2)}), ftrain.Checkpoints("run", keep=2)
    >>> if path := checkpoints.latest():
    ...     state = ftrain.load(path, like=state)
    >>> state, info = step(state, torch.ones(2))
    >>> checkpoints.save(state).name
    'step-00000001.safetensors'
    """

    def __init__(self, folder: PathLike, *, keep: int | None = None) -> None:
        if keep is not None and not (is_integer(keep) and keep >= 1):
            raise ValueError(f"keep must be a whole number, at least 1, or None to keep all, not {keep!r}.")
        self._folder, self._keep = local_path(folder, "Checkpoints").absolute(), keep

    def __repr__(self) -> str:
        return f"Checkpoints({str(self._folder)!r}, keep={self._keep})"

    def save(self, state: TrainState, *, extra: Any = None, frozen: bool = True) -> Path:
        """Save to a file named after `state.step`, then delete earlier checkpoints beyond `keep`. Returns the path."""
        step = int(to_save(state).calls)
        path = self._folder / f"step-{step:08}.safetensors"
        save(path, state, extra=extra, frozen=frozen)
        files = self._files()
        if self._keep is not None:
            earlier = [file for file_step, file in files.items() if file_step < step and _open_error(file) is None]
            for old in earlier[self._keep - 1 :]:
                old.unlink(missing_ok=True)
        if later := [file.name for file_step, file in files.items() if file_step > step and _open_error(file) is None]:
            warn(
                f"{self._folder} holds later checkpoints than step {step}: {listing(later)}. They are kept, and "
                "latest() prefers them. If they are from another run, or one that was rolled back, move them away."
            )
        return path

    def latest(self) -> Path | None:
        """The checkpoint of the highest step, or None if there is none yet.

        A file that is truncated or has a bad header is skipped with a warning. If every file is damaged, this raises.
        """
        faults: list[Exception] = []
        for path in self._files().values():
            if not isinstance(fault := _open_error(path), DamagedError):
                for skipped in faults:
                    warn(f"{skipped} The latest whole checkpoint is {path.name}.")
                return path
            faults.append(fault)
        if faults:
            raise faults[0]
        return None

    def _files(self) -> dict[int, Path]:
        """The folder's checkpoint files by step, highest first."""
        paths = self._folder.iterdir() if self._folder.exists() else ()
        found = {int(name[1]): path for path in paths if (name := _NAME.fullmatch(path.name)) and path.is_file()}
        return dict(sorted(found.items(), reverse=True))


def _open_error(path: Path) -> Exception | None:
    """The error that opening the file raises, or None. Only its header and size are checked."""
    try:
        with opened(path):
            return None
    except (ValueError, OSError) as error:
        return error
