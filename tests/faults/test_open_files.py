"""More connections than the process may have files."""

import contextlib
import resource
import socket
import ssl

import httpx
import pytest

from support.certificates import write_certificates
from support.folders import QUICK_POLL, put_model
from support.server import COMMAND

pytestmark = pytest.mark.slow

LIMITED = ("sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *COMMAND)


@pytest.mark.grpc
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_idle_connections_leave_room_for_probes_and_loads(start_server, tmp_path, scheme):
    write_certificates(tmp_path)
    (tmp_path / "models").mkdir()
    tls = ["--tls-cert=server.pem", "--tls-key=server.key"] * (scheme == "https")
    server = start_server("models", QUICK_POLL, *tls, command=LIMITED, cwd=tmp_path)
    server.wait_for_log("the limit of 256 open files allows 72 connections")
    trust = ssl.create_default_context(cafile=tmp_path / "ca.pem")

    def probe():
        url = f"{scheme}://{server.http_address}/v2/health/live"
        return httpx.get(url, verify=trust, timeout=30, trust_env=False).status_code

    with contextlib.ExitStack() as held:
        for address in (server.grpc_address, server.http_address):
            for _ in range(300):
                held.enter_context(socket.create_connection(address.split(":")))
        assert [probe() for _ in range(3)] == [200] * 3
        put_model(tmp_path / "models/m.onnx", 1)
        server.wait_for_log("model 'm' version 1 is ready")
    server.wait_for_log("the most that the limit on open files allows")
    assert "Too many open files" not in server.errors()

    (worker,) = server.workers()
    worker.rlimit(resource.RLIMIT_NOFILE, (3, 256))
    with socket.create_connection(server.http_endpoint):
        server.wait_for_log("cannot accept a connection: Too many open files")
    worker.rlimit(resource.RLIMIT_NOFILE, (256, 256))
    assert probe() == 200
