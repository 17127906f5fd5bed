"""The GPU's benchmark runs, on the CPU provider. It checks the replies, and that they are bound."""

import sys

import pytest

from support.programs import run
from support.server import ROOT

pytestmark = pytest.mark.slow


def test_a_brief_try_fills_in_the_table():
    cells = ("resnet50-grpc", "bert")
    flags = "--provider=cpu --small --without-triton --callers=4 --rounds=1 --seconds=0.05".split()
    printed = run(sys.executable, ROOT / "benchmarks/gpu.py", *flags, "--only", *cells)
    rows = [line.strip("| ").split(" | ") for line in printed.splitlines()[-2:]]
    assert [(row[0], len(row)) for row in rows] == [(f"{cell} (small)", 7) for cell in cells]
