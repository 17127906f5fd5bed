"""SIGTERM fails no accepted request, and old connections are asked to move on."""

import signal
import subprocess
import time

import grpc
import httpx
import numpy as np
import pytest

from support import v2, zoo
from support.folders import put_model
from support.raw_grpc import RawGrpc, framed
from support.refusals import Refused
from support.server import wait_until
from support.stubs import InferenceStub
from support.traffic import Traffic, flawless_traffic

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.grpc
def test_it_serves_through_the_delay_while_not_ready(start_server, tmp_path, workers):
    flags = ("--drain-delay=1000", f"--workers={workers}")
    server = start_server(put_model(tmp_path / "m.onnx", 1), *flags)
    with flawless_traffic(server, 1) as traffic:
        server.process.terminate()
        wait_until(lambda: set(server.on_fresh_connections("/v2/health/ready")) == {503})
        traffic.wait_for(1)
    assert server.errors() == ""
    server.process.kill()


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.grpc
def test_after_the_delay_it_only_refuses_connections(start_server, tmp_path, workers):
    flags = ("--drain-delay=1", f"--workers={workers}")
    server = start_server(put_model(tmp_path / "m.onnx", 1), *flags)
    with Traffic(server) as traffic:
        traffic.wait_for(1)
        assert traffic.failures == []
        began = time.monotonic()
        server.process.terminate()
        assert server.process.wait(timeout=30) == 0
        assert time.monotonic() - began >= 1
    assert set(traffic.answers) == {1}
    for failure in traffic.failures_apart_from_closing():
        is_unavailable = isinstance(failure, Refused) and failure.status == 503
        assert is_unavailable or isinstance(failure, httpx.ConnectError), repr(failure)
    assert server.errors() == ""


@pytest.mark.grpc
def test_an_open_stream_does_not_hold_the_shutdown_up(start_server, tmp_path):
    server = start_server(zoo.write(tmp_path, "constant"))

    def requests():
        yield v2.grpc_request("constant", {})
        server.process.wait(timeout=20)

    replies = InferenceStub(server.channel).ModelStreamInfer(requests())
    assert next(replies).infer_response.outputs
    server.process.terminate()
    assert replies.code() == grpc.StatusCode.UNAVAILABLE
    assert server.process.wait(timeout=10) == 0


@pytest.mark.grpc
def test_a_silent_connection_does_not_hold_the_shutdown_up(start_server, tmp_path):
    server = start_server(zoo.write(tmp_path, "constant"), "--drain-timeout=1000")
    with RawGrpc(server) as connection:
        connection.round_trip()
        server.process.terminate()
        assert server.process.wait(timeout=15) == 0
    assert server.errors() == ""


@pytest.mark.grpc
def test_a_reply_that_is_read_slowly_is_not_cut_off(start_server, tmp_path):
    server, count = start_server(zoo.write(tmp_path, "filled")), 4_000_000
    request = v2.grpc_request("filled", {"shape": np.array([count])}).SerializeToString()
    with RawGrpc(server, window_bytes=2**30) as connection:
        connection.send(call := connection.begin(), framed(request))
        connection.until(lambda: connection.outcomes[call].data)
        server.process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(timeout=5)
        outcome = connection.outcome(call)
    assert outcome.status == 0 and len(outcome.data) > 4 * count


@pytest.mark.grpc
def test_the_drain_timeout_bounds_the_wait(start_server, tmp_path):
    server = start_server(zoo.write(tmp_path, "loop"), "--drain-timeout=0.5")
    with server.calling("loop", zoo.ENDLESS):
        server.process.terminate()
        assert server.process.wait(timeout=10) == 0


def test_a_second_signal_ends_it_at_once(start_server, tmp_path):
    server = start_server(zoo.write(tmp_path, "loop"), "--drain-delay=100")
    (worker,) = server.workers()
    server.process.terminate()
    wait_until(lambda: server.http.get("/v2/health/ready").status_code == 503)
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(timeout=10) == 128 + signal.SIGINT
    assert not worker.is_running()


def test_connections_are_renewed_after_their_maximum_age(start_server, tmp_path):
    flags = ("--max-connection-age=0.3", "--grpc-engine=grpcio")
    server = start_server(put_model(tmp_path / "m.onnx", 1), *flags)
    ports = [int(address.split(":")[1]) for address in (server.http_address, server.grpc_address)]
    peers = {port: set() for port in ports}

    def have_all_been_renewed():
        for each in server.workers()[0].net_connections():
            if each.raddr:
                peers[each.laddr.port].add(each.raddr.port)
        return all(len(seen) > 4 for seen in peers.values())

    with flawless_traffic(server, 1):
        wait_until(have_all_been_renewed)
