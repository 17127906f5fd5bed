"""perf_analyzer and Node's gRPC client, unmodified."""

import re
import shutil
from pathlib import Path

import pytest
import trustme

from support import zoo
from support.folders import write
from support.programs import program, run
from support.server import ROOT

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]


@pytest.mark.parametrize(
    ("protocol", "options"), [("http", []), ("grpc", []), ("grpc", ["--streaming", "--async"])]
)
def test_perf_analyzer(server, protocol, options):
    report = run(
        *(program("perf_analyzer"), "-m", "iris", "--shape", "measurements:1,4", "-i", protocol),
        *("-u", getattr(server, f"{protocol}_address"), "--concurrency-range", "4", *options),
        # Only whether it works is of interest here, so any three windows count as stable.
        # They go by count, since it fails on a span of time in which no request ends.
        *("--measurement-mode", "count_windows", "--stability-percentage", "999"),
    )
    assert float(re.search(r"Throughput: ([\d.]+) infer/sec", report)[1]) > 0
    assert int(re.search(r"Successful request count: (\d+)", report)[1]) > 0


@pytest.mark.parametrize("engine", ["grpcio", "nghttp2"])
def test_the_grpc_contract_from_node(start_server, tmp_path, engine):
    shutil.copy(Path(__file__).parent / "peers/use_grpc_js.mjs", tmp_path)
    run(program("npm"), "install", "--prefix", tmp_path, "@grpc/grpc-js@1", "@grpc/proto-loader@0")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "own.pem"
    )
    write(tmp_path / "loop.yaml", "pool: {concurrency: 1}")
    server = start_server(
        *(zoo.write(tmp_path, name) for name in ("echo_float", "loop")),
        *(f"--grpc-engine={engine}", "--api-key=k", "--max-request-bytes=1MiB"),
        *("--tls-cert=own.pem", "--tls-key=own.pem"),
        cwd=tmp_path,
    )
    arguments = (server.grpc_address, ROOT / "protos", "ca.pem", "k", server.process.pid)
    assert run(program("node"), "use_grpc_js.mjs", *arguments, cwd=tmp_path) == "done\n"
    assert (server.process.wait(timeout=20), server.errors()) == (0, "")
