"""The benchmarks' controls replace methods by name, which a refactoring can break."""

import os
import sys

import pytest

from support.programs import run
from support.server import ROOT


@pytest.mark.parametrize("name", ["no_metrics", "no_shortcut", "leak"])
def test_a_control_finds_what_it_replaces(name):
    own = {"PYTHONPATH": str(ROOT / "benchmarks/controls"), "BENCHMARK_CONTROL": name}
    program = "import sys; print('onnxserve' in sys.modules)"
    assert run(sys.executable, "-c", program, "onnxserve.worker", env=os.environ | own) == "True\n"
