"""The bookkeeping of CUDA graphs, with a stand-in that is tied to addresses and overwrites its results as they do."""

import pytest
import torch

from ftrain._jit import replay, trace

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
    monkeypatch.setattr(replay.Replay, "_record", record)
    scenes.with_everything(donate=donate)
    assert len(launches) >= 4 if donate else not launches  # the scene keeps every pure state, so no address recurs
