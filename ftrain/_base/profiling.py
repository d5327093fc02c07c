"""Names the phases of a step in `torch.profiler`."""

from contextlib import AbstractContextManager
from typing import Any, Literal, TypeAlias

import torch

from . import internals
from .modes import NO_CONTEXT, is_tracing

Phase: TypeAlias = Literal["bind", "forward", "backward", "norm", "update", "collectives", "compiled_step"]


def phase(name: Phase) -> AbstractContextManager[Any]:
    """A range named `ftrain.<name>` while a profiler is recording, and otherwise a context that does nothing."""
    return (
        torch.profiler.record_function(f"ftrain.{name}")
        if internals.is_profiling() and not is_tracing()
        else NO_CONTEXT
    )
