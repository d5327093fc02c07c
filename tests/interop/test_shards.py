"""A conversion needs whole leaves."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import ftrain
from ftrain import make_train_step, optim

from ..cases import squared


@pytest.fixture
def model():
    """Its weight is a DTensor, on a mesh of this process alone."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = nn.Linear(2, 2, bias=False)
    model.weight = nn.Parameter(distribute_tensor(model.weight.detach(), init_device_mesh("cpu", (1,)), [Shard(0)]))
    yield model
    dist.destroy_process_group()


def test_a_dtensor_is_refused_both_ways(model):
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(ValueError, match="can't take DTensors, such as 'weight'"):
        ftrain.import_torch(model, optimizer)
    with pytest.raises(ValueError, match=r"only shards of 'weight'.*ftrain\.save"):
        ftrain.export_torch(make_train_step(squared, optim.adam()).init(model), optimizer)
    assert not optimizer.state
