"""Triton's and KServe's own clients, unmodified."""

import re
from pathlib import Path

import pytest

from support import zoo
from support.folders import WITH_ADMIN
from support.programs import program, run

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]


@pytest.mark.parametrize("peer", ["tritonclient", "kserve"])
def test_python_clients(request, start_server, tmp_path, peer):
    echoes = [zoo.write(tmp_path, f"echo_{name}") for name in ("string", "float16", "bool")]
    server = start_server("--demo", WITH_ADMIN, *echoes)
    python = request.getfixturevalue(f"beside_{peer}") / "python"
    script = Path(__file__).parent / f"peers/use_{peer}.py"
    assert run(python, script, server.http_address, server.grpc_address) == "done\n"


@pytest.mark.parametrize(
    ("protocol", "options"), [("http", []), ("grpc", []), ("grpc", ["--streaming", "--async"])]
)
def test_perf_analyzer(server, protocol, options):
    report = run(
        *(program("perf_analyzer"), "-m", "iris", "--shape", "measurements:1,4", "-i", protocol),
        *("-u", getattr(server, f"{protocol}_address"), "--concurrency-range", "4", *options),
        # Only whether it works is of interest here, so any three short windows count as stable.
        *("--measurement-interval", "300", "--stability-percentage", "999"),
    )
    assert float(re.search(r"Throughput: ([\d.]+) infer/sec", report)[1]) > 0
    assert int(re.search(r"Successful request count: (\d+)", report)[1]) > 0
