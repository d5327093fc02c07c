"""The tests of the Triton kernels under Triton's interpreter, and the package without Triton."""

import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch

from ..cases import run_python
from . import test_triton_conformance, test_triton_update

MODULES = (test_triton_update, test_triton_conformance)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, pytestconfig):
    report = tmp_path_factory.mktemp("triton") / "report.xml"
    options = ["-q", "-p", "no:cacheprovider", "-W", "ignore::RuntimeWarning", f"--junitxml={report}"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *(module.__file__ for module in MODULES), *options],
        env=os.environ | {"TRITON_INTERPRET": "1", "PYTEST_ADDOPTS": ""},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return list(ElementTree.parse(report).iter("testcase"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the same tests run on the GPU")
@pytest.mark.parametrize("name", [name for module in MODULES for name in vars(module) if name.startswith("test_")])
def test_under_tritons_interpreter(name, outcomes):
    cases = [case for case in outcomes if case.get("name").partition("[")[0] == name]
    assert cases
    for case in cases:
        for problem in (child for child in case if child.tag in ("failure", "error", "skipped")):
            pytest.fail(f"{case.get('name')}: {problem.text}", pytrace=False)


def test_triton_is_optional():
    code = """
        import os, sys, torch
        from ftrain import make_train_step, optim
        assert "triton" not in sys.modules
        sys.modules["triton"], os.environ["TRITON_INTERPRET"] = None, "1"
        step = make_train_step(lambda p: p.sum(), optim.adam(0.25))
        print(step(step.init(torch.ones(())))[0].params, step)
    """
    done = run_python(code)
    assert done.stdout.startswith("tensor(0.7500)")
    assert "Triton" not in done.stdout + done.stderr
