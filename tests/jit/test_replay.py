"""The bookkeeping of CUDA graphs, with a stand-in that is tied to addresses and overwrites its results as they do."""

import pytest
import torch

from ftrain._jit import replay, trace
from ftrain._jit.graph import Graph

from . import scenes

pytestmark = pytest.mark.usefixtures("_uncompiled")


@pytest.mark.parametrize("donate", [False, True])
def test_replays_match_the_eager_step(donate, monkeypatch):
    launches = []

    def record(self, placed):
        run = lambda: self.function(*placed)
        before, rng = [tensor.clone() for tensor in placed], torch.get_rng_state()
        outputs = [output.clone() for output in run()]
        torch._foreach_copy_(placed, before)  # recording runs nothing
        torch.set_rng_state(rng)

        def launch():
            launches.append(self)
            torch._foreach_copy_(outputs, list(run()))

        return replay._Recording(launch, outputs)

    monkeypatch.setattr(trace, "can_replay", lambda inputs: True)
    monkeypatch.setattr(replay.CudaGraphRunner, "_record", record)
    scenes.with_everything(donate=donate)
    assert len(launches) >= 4 if donate else not launches  # the scene keeps every pure state, so no address recurs


@pytest.mark.parametrize(
    ("function", "is_recordable"),
    [
        (lambda x: x * torch.rand_like(x) * torch.tensor(2.0), True),
        (lambda x: x * torch.rand(()), False),
        (lambda x: x[torch.randperm(2)], False),
        (lambda x: x + torch.tensor([1.0, 2.0]).to(x.device), False),
        (torch.linalg.inv, False),
    ],
    ids=["on the device", "host draw", "host indices", "host table", "host check"],
)
def test_a_trace_that_needs_the_host_is_not_recorded(function, is_recordable):
    graph = Graph(lambda tensors: [function(*tensors)], [torch.empty(2, 2, device="meta")])
    assert graph.is_recordable == is_recordable
