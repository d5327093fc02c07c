"""The mixed-precision policy: the storage dtype and the compute dtype of each leaf."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from .errors import unknown
from .selectors import Selector, check_selector
from .tensors import HALF_DTYPES, real

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Policy:
    """A mixed-precision policy. `"fp16"` is short for `Policy(torch.float16)`.

    Args:
        compute: The dtype of the weights that the forward pass sees, and of autocast.
        keep_fp32: A selector of leaves that stay in float32 in the forward pass. Vectors, scalars, and the weights of
            norm layers and embedding modules always do.
        emulate: Whether half-precision matrix products on a CPU are computed in float32 and rounded, as a GPU's matrix
            units do. The default is to do so unless the CPU has such units itself.
    """

    compute: torch.dtype = torch.float16
    keep_fp32: Selector = None
    _: KW_ONLY
    emulate: bool | None = None

    def __post_init__(self) -> None:
        if self.compute not in _DTYPES.values():
            raise ValueError(f"compute must be torch.float32, torch.bfloat16 or torch.float16, not {self.compute!r}.")
        if self.emulate not in (None, False, True):
            raise ValueError(f"emulate must be None, False or True, not {self.emulate!r}.")
        if self.keep_fp32 is not None:
            check_selector(self.keep_fp32, "keep_fp32")


def as_policy(precision: str | Policy) -> Policy:
    if isinstance(precision, Policy):
        return precision
    if not isinstance(precision, str) or precision not in _DTYPES:
        raise unknown("precision", precision, _DTYPES)
    return Policy(_DTYPES[precision])


def master_dtype(policy: Policy, dtype: torch.dtype) -> torch.dtype:
    """The dtype in which the state keeps a trainable leaf, and its moments."""
    if dtype.is_complex:
        return torch.promote_types(dtype, torch.complex64)
    return dtype if dtype == torch.float64 and policy.compute == torch.float32 else torch.float32


def check_weight(path: str, weight: Tensor, half: torch.dtype | None) -> None:
    """Raise a ValueError if `weight` is not finite, or overflows in `half`, since every step would then be skipped."""
    if weight.is_meta or not weight.numel():
        return
    extremes = torch.stack(torch.aminmax(real(weight)))
    if not extremes.isfinite().all():
        raise ValueError(
            f"The weight {path!r} holds NaN or infinity, or a value too large for {weight.dtype}. "
            "Initialize it with finite values, or freeze it if it is a mask."
        )
    if half and not extremes.to(half).isfinite().all():
        raise ValueError(
            f"The weight {path!r} reaches {extremes.abs().max().item():g}, which is too large for {half}. "
            f"Keep it in float32: precision=ftrain.Policy({half}, keep_fp32={path!r})."
        )


@contextmanager
def autocast(dtype: torch.dtype, device_types: Iterable[str]) -> Iterator[None]:
    with ExitStack() as stack:
        for device_type in device_types if dtype in HALF_DTYPES else ():
            if torch.amp.is_autocast_available(device_type):
                # `CastCache` takes the place of autocast's cache.
                stack.enter_context(torch.autocast(device_type, dtype, cache_enabled=False))
        yield
