"""Both trainers on two CPU processes. two_ranks.py has the checks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("lightning")
pytest.importorskip("transformers")


def test_both_trainers_train_and_resume_on_two_ranks(tmp_path):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, *launch, "-m", "tests.trainers.two_ranks", str(tmp_path)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True, timeout=600
    )
    assert (done.returncode, done.stdout.count("all checks passed")) == (0, 2), done.stderr[-6000:]
