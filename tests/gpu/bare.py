"""Runs code as on a GPU machine that has only a few packages."""

import os
import textwrap
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..cases import run_python

ROOT = Path(__file__).parents[2]
RUNTIME = ("torch", "triton", "numpy", "optree")


def run_with_only(packages, code, **environment):
    """Run `code` in a new process that can import only the standard library, ftrain, `packages` and their needs."""
    allowed = _with_requirements({"ftrain", *packages})
    modules = metadata.packages_distributions()
    blocked = {name for name, owners in modules.items() if allowed.isdisjoint(map(canonicalize_name, owners))}
    blocked -= {"tests", "benchmarks"}  # some wheels install folders of these names
    prelude = f"import sys\nfor name in {sorted(blocked)}:\n    sys.modules.setdefault(name, None)\n"
    environment |= {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    return run_python(prelude + textwrap.dedent(code), cwd=ROOT, env=os.environ | environment)


def _with_requirements(names):
    found = set()
    while names := names - found:
        found.add(name := names.pop())
        for distribution in metadata.distributions(name=name):
            needs = map(Requirement, distribution.requires or ())
            names |= {canonicalize_name(n.name) for n in needs if not n.marker or n.marker.evaluate({"extra": ""})}
    return found
