"""`Checkpoints`: a folder of them, named by their steps."""

import re
from numbers import Integral
from pathlib import Path
from typing import Any

from .._base.errors import listing, warn
from .._state.train_state import TrainState
from .container import DamagedError, opened
from .files import PathLike, local_path, save, to_save

_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})\.safetensors")


class Checkpoints:
    """A run's folder of checkpoints, `step-00000100.safetensors` and so on. It remembers nothing but its arguments.

    Args:
        folder: It is made at the first save. Files with other names are left alone.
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
        if keep is not None and (isinstance(keep, bool) or not isinstance(keep, Integral) or keep < 1):
            raise ValueError(f"keep must be a whole number, at least 1, or None to keep all, not {keep!r}.")
        self._folder, self._keep = local_path(folder, "Checkpoints").absolute(), keep

    def __repr__(self) -> str:
        return f"Checkpoints({str(self._folder)!r}, keep={self._keep})"

    def save(self, state: TrainState, *, extra: Any = None, frozen: bool = True) -> Path:
        """`ftrain.save` under the state's `step`. Then the oldest of the earlier steps go. Gives the new file."""
        step = int(to_save(state).calls)
        path = self._folder / f"step-{step:08}.safetensors"
        save(path, state, extra=extra, frozen=frozen)
        files = self._files()
        if self._keep is not None:
            earlier = [own for number, own in files.items() if number < step and _fault(own) is None]
            for old in earlier[self._keep - 1 :]:
                old.unlink(missing_ok=True)
        if later := [own.name for number, own in files.items() if number > step and _fault(own) is None]:
            warn(
                f"{self._folder} holds later checkpoints than step {step}: {listing(later)}. They are kept, and "
                "latest() prefers them. If they are from another run, or one that was rolled back, move them away."
            )
        return path

    def latest(self) -> Path | None:
        """The checkpoint of the highest step, or None if there is none yet.

        One that is truncated or has a bad header is passed over with a warning. If all are, that is an error.
        """
        faults: list[Exception] = []
        for path in self._files().values():
            if not isinstance(fault := _fault(path), DamagedError):
                for passed in faults:
                    warn(f"{passed} The latest whole checkpoint is {path.name}.")
                return path
            faults.append(fault)
        if faults:
            raise faults[0]
        return None

    def _files(self) -> dict[int, Path]:
        """By step, the highest first."""
        paths = self._folder.iterdir() if self._folder.exists() else ()
        found = {int(name[1]): path for path in paths if (name := _NAME.fullmatch(path.name)) and path.is_file()}
        return dict(sorted(found.items(), reverse=True))


def _fault(path: Path) -> Exception | None:
    """Why this release can't open the file, as far as its header and size tell."""
    try:
        with opened(path):
            return None
    except (ValueError, OSError) as error:
        return error
