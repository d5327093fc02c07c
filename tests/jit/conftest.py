import pytest

from ftrain._base import internals


@pytest.fixture
def _uncompiled(monkeypatch):
    """Traces run as they are, since each takes seconds to compile. test_compiled.py covers the compiler."""
    monkeypatch.setattr(internals, "compile_trace", lambda graph, examples, options: graph)
