import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

from ftrain._base import compiler_internals

settings.register_profile(
    "ftrain", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("ftrain")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_sessionstart():
    """A shell's background job starts with Ctrl-C ignored, and some tests send one."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def _uncompiled(monkeypatch):
    """Traces run as they are, since each takes seconds to compile. jit/test_compiled.py covers the compiler."""
    monkeypatch.setattr(compiler_internals, "compile_trace", lambda graph, examples, options: graph)
