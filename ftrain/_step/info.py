"""What a step reports."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .._paths import register_node


@dataclass(frozen=True, eq=False)
class Info:
    """What one loss did in one step. The tensors are 0-d, detached and on the device."""

    loss: Tensor | None
    """Unscaled. None where none was computed."""
    applied: Tensor
    """Whether the weights moved."""
    found_inf: Tensor
    """Whether the step was skipped for a loss, gradient, norm or buffer that wasn't finite."""
    loss_scale: Tensor
    """The scale that this step used."""
    grad_norm: Tensor
    """Over the active partitions, unscaled and before clipping."""
    skipped_in_a_row: Tensor
    lr: Any
    """The learning rate: a tensor, or where there are partitions, a dict of them."""
    aux: Any
    """What `loss_fn` returned beside the loss, detached."""


def _flatten(info: Info) -> tuple[dict[str, Any], None]:
    """torch's pytrees would take a None for a leaf, and vmap would refuse it."""
    return {name: value for name, value in vars(info).items() if value is not None}, None


def _unflatten(children: dict[str, Any], static: None) -> Info:
    return Info(**dict.fromkeys(Info.__dataclass_fields__) | children)  # type: ignore[arg-type]


register_node(Info, _flatten, _unflatten)
