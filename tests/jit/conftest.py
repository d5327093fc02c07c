import pytest

from ftrain import _torch


@pytest.fixture
def _uncompiled(monkeypatch):
    """Traces run as they are, since each takes seconds to compile. test_compiled.py covers the compiler."""
    monkeypatch.setattr(_torch, "compile_trace", lambda graph, examples, options: graph)
