"""Converts between `GradScaler`s and a state's loss scales."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, TypeAlias

from torch.amp.grad_scaler import GradScaler

from .._base.errors import describe, listing
from .._state.layout import LossKey
from .._state.loss_scale import DynamicScale
from .._state.packed import PackedState

Scalers: TypeAlias = GradScaler | Mapping[Any, GradScaler] | None
_SETTINGS = ("growth_factor", "backoff_factor", "growth_interval")
_TRACKER = "_growth_tracker"


def by_loss(scalers: Scalers) -> dict[LossKey, GradScaler]:
    found: dict[LossKey, GradScaler]
    found = {} if scalers is None else dict(scalers) if isinstance(scalers, Mapping) else {None: scalers}
    for scaler in found.values():
        if not isinstance(scaler, GradScaler):
            raise TypeError(
                f"Expected a GradScaler, or a dict of them with the keys of the losses, not {describe(scaler)}."
            )
        if type(scaler).update is not GradScaler.update:
            raise TypeError(
                f"{type(scaler).__name__} changes its scale by a rule of its own. Leave it out, and give "
                "make_train_step loss_scale=ftrain.DynamicScale(scaler.get_scale(), ...)."
            )
        try:
            copy.copy(scaler)
        except AssertionError:
            raise ValueError("The GradScaler is in the middle of a step. Call scaler.update() first.") from None
    return found


def rule_of(scalers: Mapping[LossKey, GradScaler]) -> DynamicScale | Literal["auto"] | None:
    """The `loss_scale` for `make_train_step`."""
    saved = [scaler.state_dict() for scaler in scalers.values()]
    if not saved:
        return "auto"
    if differing := [name for name in _SETTINGS if len({state_dict.get(name) for state_dict in saved}) > 1]:
        raise ValueError(
            f"The scalers differ in {listing(differing)}, but a step has one rule for all its losses. Give them the "
            "same settings, and enable all or none."
        )
    if not saved[0]:
        return None
    scales = [state_dict["scale"] for state_dict in saved]
    return DynamicScale(
        scales[0],
        **{name: saved[0][name] for name in _SETTINGS},
        min_scale=min(DynamicScale.min_scale, *scales),
        max_scale=max(DynamicScale.max_scale, *scales),
    )


def read(scalers: Mapping[LossKey, GradScaler], fresh: PackedState) -> PackedState:
    """Return the packed state `fresh` with each scaler's scale and growth tracker."""
    scales = dict(fresh.scales)
    for key, scaler in scalers.items():
        if saved := scaler.state_dict():
            scale, good_steps = scales[key][:2]
            scales[key] = scales[key]._replace(
                scale=scale.new_full((), saved["scale"]), good_steps=good_steps.new_full((), saved[_TRACKER])
            )
    return replace(fresh, scales=scales)


def state_dicts(scalers: Mapping[LossKey, GradScaler], packed: PackedState) -> dict[GradScaler, dict[str, Any]]:
    """The `state_dict` to load into each enabled scaler. One shared by several losses gets their lowest scale."""
    losses = packed.layout.losses
    if scalers and None not in scalers and set(scalers) != set(losses):
        raise ValueError(
            f"The scalers are for the losses {listing(scalers)}, but the state has {listing(losses)}. Give one for "
            "each, or a single GradScaler."
        )
    found = {}
    for scaler in filter(GradScaler.is_enabled, scalers.values()):
        keys = [key for key in losses if scalers.get(key, scalers.get(None)) is scaler]
        served = [packed.scales[key] for key in keys if key in packed.layout.dynamic_losses]
        if not served:
            raise ValueError("The state's loss scale is static, and a GradScaler's is not. Leave the scaler out.")
        scale, good_steps = min((float(state.scale), int(state.good_steps)) for state in served)
        tracker = min(good_steps, scaler.get_growth_interval() - 1)  # GradScaler grows only on equality
        found[scaler] = scaler.state_dict() | {"scale": scale, _TRACKER: tracker}
    return found
