"""Turns generated source into a Triton kernel, and launches kernels."""

import functools
import hashlib
import importlib.util
import linecache
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

WARPS = {"squares": 4, "scalars": 4, "update": 8}
"""By a kernel's name. They are not autotuned, since they affect rounding, which must be the same in every run."""


def is_available(device: torch.device) -> bool:
    """Whether kernels run on `device`: a GPU, or under Triton's interpreter the CPU."""
    return device.type == ("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda") and _is_installed()


@functools.cache
def define(name: str, parameters: tuple[str, ...], body: tuple[str, ...], unspecialized: tuple[str, ...]) -> Any:
    """A kernel that may call the functions of `kernels.py`. Triton compiles it once, whatever `unspecialized` are."""
    import triton  # type: ignore[import-untyped, import-not-found, unused-ignore]

    from . import kernels

    source = f"def {name}({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in body)
    file, scope = f"<ftrain's {name} kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>", dict(vars(kernels))
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # Triton reads the source
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[name], do_not_specialize=unspecialized, do_not_specialize_on_alignment=unspecialized)


def launch(kernel: Any, programs: int, device: torch.device, arguments: Sequence[Any]) -> None:
    from . import kernels

    if (device.type == "cpu") != kernels.INTERPRETED:  # the kernels would mix host and GPU addresses
        raise RuntimeError("TRITON_INTERPRET has changed since Triton was imported")
    if programs:  # Triton uses the current device
        with np.errstate(all="ignore") if device.type == "cpu" else torch.cuda.device(device.index):
            kernel[(programs,)](*arguments, num_warps=WARPS[kernel.fn.__name__], enable_fp_fusion=True)


@functools.cache
def _is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None
