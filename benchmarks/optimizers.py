"""The donated fp16 update of each elementwise optimizer, beside a memory copy, torch.optim and HeavyBall."""

import argparse
import gc
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"rows to run, by default all of: {', '.join(ROWS)}")
    parser.add_argument("--heavyball", action="store_true", help="add HeavyBall, which compiles for minutes a row")
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - ROWS.keys():
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    shapes = gpt_shapes(8, 0, 16, 4) if arguments.tiny else gpt_shapes()
    show_machine()
    results = []
    for name in arguments.names or ROWS:
        results.append([name, *compare(ROWS[name], shapes, arguments.heavyball)])
        gc.collect()
    values = sum(torch.Size(shape).numel() for shape in shapes.values())
    header = ["optimizer", "bytes a value", "ms", "time against a copy", *(f"speed against {peer}" for peer in PEERS)]
    show(f"GPT-shaped: {len(shapes)} leaves, {values / 1e6:.2f}M values", header, results)
