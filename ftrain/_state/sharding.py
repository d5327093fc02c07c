"""Where a leaf lies when each rank holds a piece of it. The state keeps the piece, and the user sees a DTensor."""

import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def is_dtensor(value: Any) -> bool:
    """Without importing DTensor, which is slow and which some builds of torch lack."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


@dataclass(frozen=True)
class ShardSpec:
    mesh: Any
    placements: tuple[Any, ...]
    shape: tuple[int, ...]
    """Of the whole."""
    given: bool
    """Whether the user made it a DTensor. If so, the loss gets it as one."""

    @classmethod
    def of(cls, dtensor: Any) -> "ShardSpec":
        return cls(dtensor.device_mesh, tuple(dtensor.placements), tuple(dtensor.shape), True)

    @cached_property
    def axes(self) -> tuple[Any, ...]:
        """The dimensions of the mesh along which the pieces differ, each as this rank's process group."""
        return tuple(self.mesh.get_group(k) for k, how in enumerate(self.placements) if not how.is_replicate())

    @property
    def cut_along(self) -> int:
        """The dimension of a leaf that ftrain has sharded."""
        return next(how.dim for how in self.placements if how.is_shard())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "axes"} | {"rank": _own_rank()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (pickled := state.pop("rank")) != _own_rank():
            raise ValueError(
                f"This state was pickled by {pickled}, and holds only that rank's pieces of the weights, but this is "
                f"{_own_rank()}. Use ftrain.save and ftrain.load, whose file is whole and loads anywhere."
            )
        vars(self).update(state)

    def as_dtensor(self, piece: Tensor) -> Tensor:
        """A DTensor over the same memory."""
        from torch.distributed.tensor import DTensor

        strides = torch.empty(self.shape, device="meta").stride()
        return DTensor.from_local(piece, self.mesh, self.placements, shape=torch.Size(self.shape), stride=strides)

    def full_tensor(self, piece: Tensor) -> Tensor:
        """A collective."""
        return full_tensor(self.as_dtensor(piece.contiguous()))

    def to_local(self, tensor: Any) -> Tensor:
        """This rank's piece of a whole tensor, or of a DTensor. A collective if that lies otherwise."""
        from torch.distributed.tensor import distribute_tensor

        if is_dtensor(tensor) and tensor.device_mesh == self.mesh:
            return tensor.detach().redistribute(self.mesh, self.placements).to_local()
        return distribute_tensor(
            full_tensor(tensor).detach(), self.mesh, self.placements, src_data_rank=None
        ).to_local()


def _own_rank() -> str:
    is_joined = dist.is_available() and dist.is_initialized()
    return f"rank {dist.get_rank()} of {dist.get_world_size()}" if is_joined else "a process without ranks"


def full_tensor(tensor: Any) -> Tensor:
    """A plain tensor. For a DTensor this is a collective."""
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def to_local(tensor: Any) -> Tensor:
    """What this rank holds of it."""
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor


def assign(target: Tensor, source: Tensor) -> None:
    """`target.copy_(source)`, where either may be a DTensor. A collective if they lie differently."""
    to_local(target).copy_(ShardSpec.of(target).to_local(source) if is_dtensor(target) else full_tensor(source))
