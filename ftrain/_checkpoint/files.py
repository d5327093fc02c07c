"""`save`, `load` and `load_extra`."""

import errno
import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from .._base.errors import describe, warn
from .._base.modes import is_transformed, step_modes
from .._base.numbers import is_flag
from .._base.selectors import Selector
from .._distributed.gathering import on_all_ranks
from .._distributed.process_groups import digest
from .._modules.runs import Run
from .._state.packed import PackedState
from .._state.train_state import TrainState, check_state
from .atomic import replacing
from .container import Source, opened, write
from .description import describe_state
from .ranks import write_on_first
from .restore import whole_state
from .values import decode, read_tensor
from .weights import weights_alone

PathLike: TypeAlias = str | os.PathLike[str]


@step_modes()
def save(path: PathLike, state: TrainState, *, extra: Any = None, frozen: bool = True) -> None:
    """Write a state to one safetensors file, atomically and durably: a failed save leaves an existing file intact.

    Args:
        path: The file to write. `~` is expanded, and missing folders are made.
        state: The state to save, which is not modified. If it is sharded, every rank must call, and the first writes.
        extra: Anything else that a run needs, for `load_extra`: tensors, NumPy arrays, numbers, strings, bytes and
            None, in dicts, lists and tuples.
        frozen: False leaves the frozen leaves out. `load` then takes them from `like`, and checks them by checksum.

    >>> step = make_train_step(lambda p, x: (p["w"] * x).sum(), optim.sgd(0.5))
    >>> state, info = step(step.init({"w": torch.ones(2)}), torch.tensor([1.0, 2.0]))
    >>> ftrain.save("run.safetensors", state, extra={"epoch": 3})
    >>> ftrain.load("run.safetensors", like=step.init({"w": torch.ones(2)})).params
    {'w': tensor([0.5000, 0.0000])}
    >>> ftrain.load_extra("run.safetensors")
    {'epoch': 3}
    """
    if not isinstance(state, TrainState):
        _file_path(path, "save")  # gives the clearer error if the arguments were swapped
    if not is_flag(frozen):
        raise TypeError(f"frozen must be True or False, not {frozen!r}.")
    packed, frozen = to_save(state), bool(frozen)
    with on_all_ranks(packed.layout, "save" if frozen else "save without the frozen leaves") as process_groups:
        file_path = _file_path(path, "save")
        description, sources, version = describe_state(packed, extra, frozen)
        if process_groups:
            write_on_first(process_groups, packed, partial(_write, file_path, version, description), sources)
        else:
            _write(file_path, version, description, sources)
    if state._dropped_successor():
        warn(
            "This state was donated to a step (donate=True) whose result was dropped, perhaps by a Ctrl-C. That result "
            "has been saved in its place."
        )


@step_modes()
def load(path: PathLike, like: TrainState, *, only_weights: Selector = False) -> TrainState:
    """Load a state that `save` wrote. Training resumes exactly where it stopped. No code from the file is run.

    Args:
        path: The file to read.
        like: A state of the same structure, usually `step.init(model)`. It is not changed. The result has its modules,
            devices and precision.
        only_weights: True loads the weights and buffers alone, and a selector only the selected ones. The rest comes
            from `like`: the other leaves, optimizer state, loss scale, count and seed.

    Raises:
        ValueError: The file is truncated, altered or of a newer format, or doesn't fit `like`.
    """
    if only_weights is None:
        raise TypeError("only_weights must be True, False or a selector, not None.")
    if not isinstance(like, TrainState):
        _file_path(path, "load")  # gives the clearer error if the arguments were swapped
    packed = _packed(like, "load")
    with on_all_ranks(packed.layout, "load") as process_groups, opened(_file_path(path, "load")) as reader:
        if process_groups:
            process_groups.check_in_sync(
                {"the checkpoint, by its digest": digest(reader.tensors), "only_weights": only_weights is not False}
            )
        Run.of(packed.layout.model).has_stepped = True  # as for exports: the modules lack the state's weights
        if only_weights is False:
            return TrainState._of(whole_state(reader, packed))
        return TrainState._of(weights_alone(reader, packed, only_weights, process_groups))


@step_modes()
def load_extra(path: PathLike) -> Any:
    """Load the `extra` that `save` was given, with its tensors on the CPU. Reads nothing else, and needs no state."""
    with opened(_file_path(path, "load_extra")) as reader:
        return decode(reader.description["extra"], partial(read_tensor, reader))


def to_save(state: TrainState) -> PackedState:
    """The packed state to save. For a donated state whose successor was dropped, that is the successor's.

    A Ctrl-C can arrive before a step's result is assigned, so a handler may hold only the donated state. Raising an
    error there would lose the run.
    """
    check_state(state, "save")
    return state._dropped_successor() or _packed(state, "save")


def local_path(path: PathLike, caller: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        hint = " Checkpoints.latest() gives None when there is no checkpoint yet." if path is None else ""
        raise TypeError(f"The first argument of {caller} is a path, not {describe(path)}.{hint}")
    if re.match(r"[a-zA-Z][a-zA-Z0-9]+://", os.fspath(path)):
        raise ValueError(f"{caller} takes a path on this machine, not {path!r}. Copy the file, or mount the store.")
    return Path(path).expanduser()


def _write(path: Path, version: int, description: Any, sources: Mapping[str, Source]) -> None:
    try:
        with replacing(path) as file:
            write(file, description, sources, version)
    except OSError as error:
        error.add_note(f"Saving to {path} failed. No checkpoint has been damaged, and the state is unchanged.")
        raise


def _file_path(path: PathLike, caller: str) -> Path:
    file = local_path(path, caller)
    if file.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        raise IsADirectoryError(
            errno.EISDIR, f"{caller} takes a file's path. For a folder of them, use ftrain.Checkpoints", str(file)
        )
    return file


def _packed(state: TrainState, caller: str) -> PackedState:
    check_state(state, caller)
    if is_transformed():
        raise RuntimeError(f"{caller} can't run inside a torch.func transform. Call it on what the transform returns.")
    packed = state._current()
    if any(device.type == "meta" for device in packed.devices):
        raise ValueError(f"{caller} needs a state with values, and this one is on the meta device. Use a real device.")
    return packed
