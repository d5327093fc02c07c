"""The modules that the user has wrapped with `fully_shard`. For a pass, FSDP2 gathers from a state's shards."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack

from torch import Tensor, nn

from .._base.fsdp_internals import Engine, Param, is_fully_sharded


def engine_of(modules: Iterable[nn.Module]) -> Engine | None:
    sharded = list(filter(is_fully_sharded, modules))
    return Engine(sharded) if sharded else None


class FullySharded:
    """`parameters` are the modules' own, by leaf id. The engine must be settled."""

    def __init__(self, engine: Engine, parameters: Mapping[int, nn.Parameter]) -> None:
        self.engine, leaf_ids = engine, {id(parameter): i for i, parameter in parameters.items()}
        everyone = [param for group in engine.groups for param in group.params]
        self.params: dict[int, Param] = {leaf_ids[id(p.sharded)]: p for p in everyone if id(p.sharded) in leaf_ids}
        """By leaf id."""
        if len(self.params) < len(everyone):
            raise ValueError(
                "A parameter was replaced or tied after fully_shard, or is sharded by two calls of it, so FSDP2 would "
                "not train it. Tie weights first, and put the modules that share one in the same fully_shard call."
            )
        for param in (param for param in everyone if param.sharded.is_meta):
            param.empty()

    def swap_in(self, weights: Sequence[Tensor], undo: ExitStack) -> list[Tensor]:
        """Make FSDP2 gather from `weights` until `undo` closes. Returns what the modules must hold for each leaf.

        A leaf of FSDP2's may be a DTensor or a local shard, and gets a gradient if it requires one.
        """
        held = list(weights)
        self.engine.settle()
        for group in self.engine.groups:
            undo.callback(group.read_dtypes)
        for i, param in self.params.items():
            shard = weights[i].to_local() if hasattr(weights[i], "to_local") else weights[i]  # type: ignore[attr-defined]
            if type(shard.detach()) is Tensor:  # a quantized shard is frozen, and gathers in a way of its own
                undo.callback(param.swap_in(shard, weights[i].requires_grad))
            held[i] = param.sharded
        for group in self.engine.groups:
            group.read_dtypes()
        undo.callback(self.engine.settle)
        return held
