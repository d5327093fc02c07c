"""Keeps pickles opening while the code moves. A pickle names each class by its module.

New pickles name the public modules. Those of the first release name private ones, which `_MOVED` brings back.
"""

import dataclasses
import sys
import types
from typing import Any

from . import optim
from ._base.paths import Index, Plain
from ._base.precision import Policy
from ._base.zero import Zero
from ._grad.microbatches import Microbatches
from ._grad.objective import LossSpec
from ._grad.per_example import ClipPerExample
from ._modules.edits import Reading
from ._modules.model import Model, Site, Watched
from ._optim_core.fused_chain import FusedChain
from ._optim_core.resolved import Partition, ResolvedSpec, Storage
from ._state.flat_group import Leaf
from ._state.loss_scale import DynamicScale, StaticScale
from ._state.sharding import ShardSpec
from ._step.api import TrainStep, make_train_step
from ._step.config import StepConfig


def publish(*packages: types.ModuleType) -> None:
    """Make the public classes of these packages pickle, and print, under their public names."""
    for package in packages:
        for name in package.__all__:
            if isinstance(value := getattr(package, name), type) or value is make_train_step:
                value.__module__ = package.__name__


def _upgraded(cls: type, **renamed: str) -> type:
    """A class that unpickles an old dataclass as a `cls`, with fields renamed and cached properties dropped."""

    class Old:
        def __setstate__(self, state: dict[str, Any]) -> None:
            known = {field.name for field in dataclasses.fields(cls)}
            values = {renamed.get(name, name): value for name, value in state.items()}
            self.__class__ = cls
            vars(self).update({name: value for name, value in values.items() if name in known})

    return Old


_MOVED: dict[str, dict[str, Any]] = {
    "_autodiff.per_example": {"ClipPerExample": ClipPerExample},
    "_loss_scale": {"DynamicScale": DynamicScale, "StaticScale": StaticScale},
    "_microbatches": {"Microbatches": Microbatches},
    "_paths": {"Index": Index},
    "_precision": {"Policy": Policy},
    "_zero": {"Zero": Zero},
    "_state.edits": {"Reading": Reading},
    "_state.group": {"Leaf": _upgraded(Leaf, place="shard_spec")},
    "_state.model": {"Model": _upgraded(Model, loose="original_tensors"), "Site": _upgraded(Site), "Watched": Watched},
    "_state.place": {"Place": ShardSpec},
    "_step.options": {
        "Options": _upgraded(StepConfig, program="resolved"),
        "Loss": _upgraded(LossSpec, parts="partitions"),
    },
    "_step.step": {"TrainStep": TrainStep, "make_train_step": make_train_step},
    "optim._maths": {"Maths": _upgraded(FusedChain)},
    "optim._program": {
        "Program": _upgraded(ResolvedSpec, parts="partitions"),
        "Part": _upgraded(Partition, ascent="sam", follows="polyak_source"),
        "Storage": Storage,
    },
    "optim._stateful": {"Plain": Plain},
}
"""By their modules in the first release, the classes that have moved since. Add a row whenever another moves."""

_OPTIMIZER_MODULES = """_adam _after _clip _from_torch _sgd
    _classic.adafactor _classic.adagrad_family _classic.adam_variants _classic.asgd _classic.lbfgs _classic.muon
    _classic.rprop _classic.sparse_adam _modern.adabelief _modern.ademamix _modern.lamb _modern.lars _modern.lion
    _modern.prodigy _modern.schedule_free _modern.soap _parts.adding _parts.clipping _parts.noise _parts.scaling"""
_MOVED |= {
    f"optim.{name}": {spec: getattr(optim, spec) for spec in optim.__all__} for name in _OPTIMIZER_MODULES.split()
}

for _name, _classes in _MOVED.items():
    sys.modules[f"ftrain.{_name}"] = _module = types.ModuleType(f"ftrain.{_name}")
    vars(_module).update(_classes)
