"""Keeps pickles opening while the code moves. A pickle names each class by its module.

New pickles name the public modules. Those of the first release name private ones, which `publish` brings back.
"""

import dataclasses
import sys
import types
from typing import Any

import torch

from ._base.paths import Index, Plain
from ._grad.objective import LossSpec
from ._modules.edits import Reading
from ._modules.model import Model, Site, Watched
from ._optim_core.fused_chain import FusedChain
from ._optim_core.resolved import Partition, ResolvedSpec, Storage
from ._state.flat_group import Leaf
from ._state.loss_scale import StaticScale
from ._state.sharding import ShardSpec
from ._step.config import StepConfig


def _upgraded(cls: type, **renamed: str) -> type:
    """A class that unpickles an old dataclass as a `cls`, with fields renamed and cached properties dropped."""

    class Old:
        def __setstate__(self, state: dict[str, Any]) -> None:
            known = {field.name for field in dataclasses.fields(cls)}
            values = {renamed.get(name, name): value for name, value in state.items()}
            self.__class__ = cls
            vars(self).update({name: value for name, value in values.items() if name in known})

    return Old


_MOVED_PRIVATE: dict[str, dict[str, Any]] = {
    "_loss_scale": {"StaticScale": StaticScale},
    "_paths": {"Index": Index},
    "_state.edits": {"Reading": Reading},
    "_state.group": {"Leaf": _upgraded(Leaf, place="shard_spec")},
    "_state.model": {"Model": _upgraded(Model, loose="original_tensors"), "Site": _upgraded(Site), "Watched": Watched},
    "_state.place": {"Place": ShardSpec},
    "_step.options": {
        "Options": _upgraded(StepConfig, program="resolved"),
        "Loss": _upgraded(LossSpec, parts="partitions"),
    },
    "optim._maths": {"Maths": _upgraded(FusedChain)},
    "optim._program": {
        "Program": _upgraded(ResolvedSpec, parts="partitions"),
        "Part": _upgraded(Partition, ascent="sam", follows="polyak_source"),
        "Storage": Storage,
    },
    "optim._stateful": {"Plain": Plain},
}
"""By their modules in the first release, the private classes that have moved. Add a row whenever another moves."""

_MOVED_PUBLIC = {
    "_autodiff.per_example": "ClipPerExample",
    "_bind": "bind release write_back",
    "_loss_scale": "DynamicScale",
    "_microbatches": "Microbatches",
    "_precision": "Policy",
    "_stack": "member stack",
    "_step.step": "TrainStep make_train_step",
    "_zero": "Zero",
    "optim._adam": "adam adamw",
    "optim._after": "clip_weights polyak",
    "optim._classic.adafactor": "adafactor",
    "optim._classic.adagrad_family": "adadelta adagrad rmsprop",
    "optim._classic.adam_variants": "adamax nadam radam",
    "optim._classic.asgd": "asgd",
    "optim._classic.lbfgs": "lbfgs",
    "optim._classic.muon": "muon",
    "optim._classic.rprop": "rprop",
    "optim._classic.sparse_adam": "sparse_adam",
    "optim._clip": "clip_by_global_norm",
    "optim._compose": "chain frozen partition",
    "optim._from_torch": "from_torch",
    "optim._hyper": "hyperparameter",
    "optim._modern.adabelief": "adabelief",
    "optim._modern.ademamix": "ademamix",
    "optim._modern.lamb": "lamb",
    "optim._modern.lars": "lars",
    "optim._modern.lion": "lion",
    "optim._modern.prodigy": "prodigy",
    "optim._modern.schedule_free": "schedule_free_adamw",
    "optim._modern.soap": "soap",
    "optim._parts.adding": "add_decayed_weights trace",
    "optim._parts.clipping": "adaptive_grad_clip clip_by_leaf_norm clip_by_value",
    "optim._parts.noise": "add_noise",
    "optim._parts.scaling": "scale_by_adam scale_by_rms scale_by_trust_ratio",
    "optim._sgd": "sgd",
}
"""The same for public names."""


def publish(*packages: types.ModuleType) -> None:
    """Make these packages' public classes pickle under their public names, and bring the old modules back."""
    public = {name: getattr(package, name) for package in packages for name in package.__all__}
    old_modules = {name: value.__module__ for name, value in public.items() if isinstance(value, type)}
    for module, names in _MOVED_PUBLIC.items():
        _add_module(module, {name: public[name] for name in names.split()})
        old_modules |= dict.fromkeys(names.split(), f"ftrain.{module}")
    for module, classes in _MOVED_PRIVATE.items():
        _add_module(module, classes)
    for package in packages:
        for name in package.__all__:
            if isinstance(public[name], type) or name == "make_train_step":
                public[name].__module__ = package.__name__
    # `torch.load` matches a user's `safe_globals` by name, and so would miss these plain records in an old file.
    records = [name for name in old_modules if dataclasses.is_dataclass(public[name]) or name == "Info"]
    torch.serialization.add_safe_globals([(public[name], f"{old_modules[name]}.{name}") for name in records])


def _add_module(name: str, values: dict[str, Any]) -> None:
    vars(sys.modules.setdefault(f"ftrain.{name}", types.ModuleType(f"ftrain.{name}"))).update(values)
