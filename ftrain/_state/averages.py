"""The weights to evaluate with, where an optimizer keeps an average beside those that it trains."""

from torch import Tensor

from .._tensors import real, send
from ..optim._leafwise import like
from .contents import Contents

_EMA = "ema.average"
_SCHEDULE_FREE = ("z", "interpolation")
"""Its weights are `y = interpolation * x + (1 - interpolation) * z`, and its average is `x`."""


def averaged_weights(contents: Contents) -> list[Tensor]:
    weights = contents.weights()
    averages: dict[int, Tensor] = {}
    for name in contents.layout.members:
        z, interpolation = (_slot(contents, name, slot) for slot in _SCHEDULE_FREE)
        for i in z.keys() & interpolation.keys():
            y, beta = real(weights[i]), send(interpolation[i], weights[i].device)
            averages[i] = y + ((1 - beta) / beta).to(y.dtype) * (y - real(z[i]))
    for name in contents.layout.members:
        averages |= {i: real(average) for i, average in _slot(contents, name, _EMA).items()}
    if not averages:
        raise ValueError(
            "averaged=True, but this state keeps no average. Wrap the optimizer in optim.ema, or use "
            "optim.schedule_free_adamw."
        )
    return [like(averages[i], weight) if i in averages else weight for i, weight in enumerate(weights)]


def _slot(contents: Contents, name: str, slot: str) -> dict[int, Tensor]:
    """By leaf number, without lending anything. Empty if the partition has no such slot."""
    layout, key = contents.layout, (name, slot)
    if name in contents.loose:
        found = contents.loose[name].get(slot, {})
        return {i: found[layout.paths[i]] for i in layout.members[name] if layout.paths[i] in found}
    values: dict[int, Tensor] = {}
    for group, columns in contents.columns.items():
        scalars = contents.scalars[group]
        values.update(zip(group.numbers, columns[key].leaves if key in columns else scalars.get(key, ())))
    return values
