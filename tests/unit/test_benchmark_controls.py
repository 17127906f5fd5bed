"""The benchmarks' own checks can fail: an error is no answer, and the soak's control leaks."""

import os
import sys

import pytest

from support.programs import run
from support.server import ROOT

pytestmark = pytest.mark.slow

_BAD_LOADS = """
import sys, pytest
import calls, harness, load, workloads

def closed_loop(call):
    return load.closed_loop(server, [call], 2, 0.01)

path, inputs = workloads.write_tiny(sys.argv[1]), workloads.tiny_inputs()
(y,) = workloads.answers(workloads.one_thread_session(path), inputs)
with harness.onnxserve(f"tiny={path}") as server:
    for make_call in (calls.v2_json, calls.v2_grpc, calls.v2_stream):
        right = make_call("tiny", inputs, "one").expecting([y])
        assert closed_loop(right).rate > 0
        with pytest.raises(AssertionError, match="Not equal"):
            closed_loop(right.expecting([y + 1]))
        with pytest.raises(RuntimeError, match="a call got"):
            closed_loop(make_call("missing", inputs, "one"))
"""


def _with_path(folder):
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / folder), str(ROOT / "server")])}


def test_the_load_counts_no_error_and_no_wrong_answer(tmp_path):
    run(sys.executable, "-c", _BAD_LOADS, tmp_path / "tiny.onnx", env=_with_path("benchmarks"))


@pytest.mark.parametrize(("module", "threads"), [("onnxserve.worker", 2), ("onnxserve", 1)])
def test_the_leak_runs_in_workers_alone(module, threads):
    program = "import threading; print(threading.active_count())"
    printed = run(sys.executable, "-c", program, module, env=_with_path("benchmarks/controls"))
    assert printed == f"{threads}\n"
