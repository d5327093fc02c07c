"""The donated fp16 update of each optimizer, beside a memory copy, torch.optim and HeavyBall.

Those that need whole leaves have a table of their own, beside torch.optim or pytorch_optimizer.
"""

import argparse
import gc
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ftrain import optim

from . import updaters
from .measure import race, show, show_machine
from .models import Shapes, gpt_shapes
from .updaters import LR


class Row(NamedTuple):
    spec: optim.Spec
    torch_optim: Callable[..., torch.optim.Optimizer] | None = None
    heavyball: str | None = None
    """The name of its nearest class there."""
    torch_fuses: bool = False


def classic(name: str, heavyball: str | None = None, torch_fuses: bool = False, **options: Any) -> Row:
    peer = partial(getattr(torch.optim, name), lr=LR, **options)
    return Row(getattr(optim, name.lower())(LR, **options), peer, heavyball, torch_fuses)


def manuals_rule() -> optim.Spec:
    page = (Path(__file__).parent.parent / "docs" / "rules.md").read_text()
    names: dict[str, Any] = {"__name__": __name__}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], names)
    return names["qhm"](LR)


ROWS = {
    "sgd": classic("SGD", "SGD", torch_fuses=True, momentum=0.9),
    "adam": classic("Adam", "AdamW", torch_fuses=True),
    "adamw": classic("AdamW", "AdamW", torch_fuses=True),
    "adagrad": classic("Adagrad", torch_fuses=True),
    "adamax": classic("Adamax"),
    "nadam": classic("NAdam", "NAdam"),
    "radam": classic("RAdam"),
    "rmsprop": classic("RMSprop", "RMSprop"),
    "adadelta": classic("Adadelta"),
    "rprop": classic("Rprop"),
    "asgd": classic("ASGD"),
    "lion": Row(optim.lion(LR)),
    "adabelief": Row(optim.adabelief(LR)),
    "ademamix": Row(optim.ademamix(LR), heavyball="AdEMAMix"),
    "schedule_free_adamw": Row(optim.schedule_free_adamw(LR), heavyball="SFAdamW"),
    "ema_of_adamw": Row(optim.ema(optim.adamw(LR))),
    "qhm": Row(manuals_rule()),
}
PEERS = ("torch foreach", "torch fused", "HeavyBall")


Build: TypeAlias = Callable[[list[Tensor]], torch.optim.Optimizer]


class WholeLeafRow(NamedTuple):
    spec: optim.Spec
    peers: dict[str, Build]
    matrices_only: bool = False
    """Whether to take only the matrices of the blocks, as Muon does. The other leaves would go to AdamW."""


def published(name: str, **options: Any) -> dict[str, Build]:
    def build(params: list[Tensor], foreach: bool) -> torch.optim.Optimizer:
        import pytorch_optimizer

        return getattr(pytorch_optimizer, name)(params, LR, foreach=foreach, **options)

    return both_ways("pytorch_optimizer", build)


def both_ways(label: str, build: Callable[..., torch.optim.Optimizer]) -> dict[str, Build]:
    return {f"{label}, loop": partial(build, foreach=False), f"{label}, foreach": partial(build, foreach=True)}


WHOLE_LEAF_ROWS = {
    "lamb": WholeLeafRow(optim.lamb(LR), published("Lamb", weight_decay=0.01, weight_decouple=False)),
    "lars": WholeLeafRow(optim.lars(LR, weight_decay=1e-4), published("LARS", weight_decay=1e-4)),
    "adafactor": WholeLeafRow(optim.adafactor(LR), both_ways("torch", partial(torch.optim.Adafactor, lr=LR))),
    "muon": WholeLeafRow(optim.muon(LR), {"torch": partial(torch.optim.Muon, lr=LR)}, matrices_only=True),
}


def bytes_a_value(spec: optim.Spec) -> int:
    """The half gradient is read twice and the half copy written. The weights and each slot are read and written."""
    slots = spec.init({"w": torch.ones(2)})["default"].values()
    return 6 + 8 * (1 + sum(isinstance(slot, dict) and slot["w"].ndim for slot in slots))


def heavyball_pipeline(shapes: Shapes, name: str) -> updaters.Runner | None:
    """In torch's pipeline, since it has no loss scale or half copy of its own. None if it doesn't run here."""
    try:
        import heavyball

        run = updaters.torch_pipeline(shapes, partial(getattr(heavyball, name), lr=LR, consume_grad=False))
        run()
    except Exception as error:
        print(f"HeavyBall's {name} failed: {type(error).__name__}: {str(error).strip()[:200]}")
        return None
    return run


def compare(row: Row, shapes: Shapes, with_heavyball: bool) -> list[object]:
    moved = bytes_a_value(row.spec)
    runners = {
        "ftrain": updaters.ftrain_update(shapes, row.spec, jit="update", donate=True),
        "copy": updaters.memory_copy(shapes, moved),
    }
    if row.torch_optim:
        runners["torch foreach"] = updaters.torch_pipeline(shapes, partial(row.torch_optim, foreach=True))
    if row.torch_optim and row.torch_fuses:
        runners["torch fused"] = updaters.torch_pipeline(shapes, partial(row.torch_optim, fused=True))
    if with_heavyball and row.heavyball and (run := heavyball_pipeline(shapes, row.heavyball)):
        runners["HeavyBall"] = run
    times = race(runners, rounds=5, calls=3)
    speeds = [f"{times[peer] / times['ftrain']:.2f}x" if peer in times else "" for peer in PEERS]
    return [moved, f"{1e3 * times['ftrain']:.2f}", f"{times['ftrain'] / times['copy']:.2f}x", *speeds]


def compare_whole_leaves(row: WholeLeafRow, shapes: Shapes) -> list[object]:
    if row.matrices_only:
        shapes = {name: shape for name, shape in shapes.items() if len(shape) == 2 and name.startswith("h")}
    runners = {name: updaters.torch_pipeline(shapes, build) for name, build in row.peers.items()}
    runners["ftrain"] = updaters.ftrain_update(shapes, row.spec, jit="update", donate=True)
    times = race(runners, rounds=3, calls=1 if row.matrices_only else 3)
    peer = min(row.peers, key=times.__getitem__)
    ours, theirs = times["ftrain"], times[peer]
    return [len(shapes), f"{1e3 * ours:.2f}", peer, f"{1e3 * theirs:.2f}", f"{theirs / ours:.2f}x"]


if __name__ == "__main__":
    known = [*ROWS, *WHOLE_LEAF_ROWS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"rows to run, by default all of: {', '.join(known)}")
    parser.add_argument("--heavyball", action="store_true", help="add HeavyBall, which compiles for minutes a row")
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    shapes = gpt_shapes(8, 1, 16, 4) if arguments.tiny else gpt_shapes()
    show_machine()
    fused, whole = [], []
    for name in arguments.names or known:
        if name in ROWS:
            fused.append([name, *compare(ROWS[name], shapes, arguments.heavyball)])
        else:
            whole.append([name, *compare_whole_leaves(WHOLE_LEAF_ROWS[name], shapes)])
        gc.collect()
    values = sum(torch.Size(shape).numel() for shape in shapes.values())
    title = f"GPT-shaped: {len(shapes)} leaves, {values / 1e6:.2f}M values"
    if fused:
        speeds = [f"speed against {peer}" for peer in PEERS]
        show(title, ["optimizer", "bytes a value", "ms", "time against a copy", *speeds], fused)
    if whole:
        show(f"{title}, whole leaves", ["optimizer", "leaves", "ms", "fastest peer", "its ms", "speed"], whole)
