"""Today's code gives the losses and states that the first release gave, dropout included."""

import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from .runs import RUNS, STEPS, advance, start, values

RECORDED = json.loads(Path(__file__).with_name("runs.json").read_text())


def assert_as_recorded(name, found, expected):
    """Another dropout mask would move a loss by about 0.1. Half precision rounds differently from CPU to CPU."""
    tolerance = 1e-2 if "precision" in RUNS[name][3] else 2e-5
    assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_repeats_the_first_releases(name):
    if name == "jit=True" and torch.__version__ >= "2.14":
        pytest.skip("the record is from torch 2.13, and with 2.14 the first release gives other losses too")
    state, infos = advance(name, *start(name), STEPS)
    assert_as_recorded(name, {"losses": [info.loss.item() for info in infos], "state": values(state)}, RECORDED[name])
