"""Checks that import and export don't silently drop an LR scheduler, which is in no optimizer's or step's state."""

import gc
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from .._base.errors import listing, warn
from .._optim_core.resolved import DEFAULT
from .groups import SCHEDULER_KEYS, ParamGroup


def attached(groups: Sequence[ParamGroup]) -> dict[str, list[LRScheduler]]:
    """Find each group's live schedulers, through the garbage collector.

    An optimizer has no reference to its schedulers, and ReduceLROnPlateau adds no key to its groups.
    """
    holders = gc.get_referrers(*(group.optimizer for group in groups))
    if tables := [obj for obj in holders if type(obj) is dict and "optimizer" in obj]:  # an object's __dict__
        holders += gc.get_referrers(*tables)
    alive = [obj for obj in holders if LRScheduler in type(obj).__mro__]
    return {g.name: [obj for obj in alive if getattr(obj, "optimizer", None) is g.optimizer] for g in groups}


def scheduled(group: ParamGroup, has_scheduler: bool) -> list[str]:
    """The names of the group's hyperparameters that a scheduler sets."""
    names = ["lr"] if has_scheduler or SCHEDULER_KEYS & group.settings.keys() else []
    cycled = "betas" if "betas" in group.settings else "momentum"
    return [*names, cycled] if "max_momentum" in group.settings else names


def check_replaced(group: ParamGroup, schedulers: Sequence[LRScheduler], hyper: Mapping[str, Any]) -> None:
    """Raise an error if a scheduler has been setting a hyperparameter that `hyper` doesn't override."""
    if missing := [name for name in scheduled(group, bool(schedulers)) if name not in hyper]:
        which = ", ".join(sorted({type(scheduler).__name__ for scheduler in schedulers})) or "a scheduler"
        now: dict[str, Any] = {name: group.settings[name] for name in missing}
        now = now if group.name == DEFAULT else {group.name: now}
        raise ValueError(
            f"{group} has its {listing(missing)} set by {which}, which a step would never call. Pass "
            f"hyper={{{missing[0]!r}: schedule}}, with its counterpart from ftrain.schedules. Or pass hyper={now}, "
            "to stay at the present value or to give each step its own."
        )


def check_continues(group: ParamGroup, hyper: Mapping[str, Any], count: int) -> None:
    """Warn if the learning rate jumps on import, which means that the schedule or count isn't the scheduler's."""
    if callable(schedule := hyper.get("lr")) and SCHEDULER_KEYS & group.settings.keys():
        new, old = float(schedule(torch.tensor(count, device="cpu"))), float(group.settings["lr"])
        if not math.isclose(new, old, rel_tol=1e-5, abs_tol=1e-15):
            warn(
                f"The rate of {group} jumps from {old:g} to {new:g}, which its schedule gives at the count {count}. "
                "Schedules count updates, not epochs. If the scheduler has also counted skipped steps, pass "
                "count=scheduler.last_epoch."
            )


def check_caught_up(group: ParamGroup, schedulers: Sequence[LRScheduler], count: int) -> None:
    """Warn if no scheduler is at `count`. One is enough: the children of a composite scheduler lag behind it."""
    counted = [scheduler for scheduler in schedulers if not isinstance(scheduler, ReduceLROnPlateau)]
    counts = [scheduler.last_epoch for scheduler in counted if hasattr(scheduler, "last_epoch")]
    if counts and count not in counts:
        warn(
            f"{group} has had {count} updates, but its scheduler stands at {max(counts)} and is not moved. If it is "
            "stepped after every update, step it up to that count before export_torch."
        )
