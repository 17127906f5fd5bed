"""Threads, long runs, time limits and shutdown."""

import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from support import zoo
from support.clients import CLIENTS, TensorProtoBinary, TensorProtoGrpc
from support.metrics import metric
from support.reference import assert_same
from support.refusals import Refused, refused
from support.server import COMMAND, wait_until
from support.stubs import PredictionStub
from support.tensorproto import to_request

TWO = {"x": np.array(2, np.float32)}


@pytest.mark.grpc
def test_health_and_other_models_answer_during_an_endless_run(server):
    request = to_request(zoo.ENDLESS, raw=True)
    endless = PredictionStub(server.channel).Predict.future(
        request, metadata=[("x-model-name", "loop")]
    )
    server.wait_until_busy()
    assert server.http.get("/v2/health/ready").json() == {"ready": True}
    health = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING
    assert TensorProtoBinary(server, raw=True).infer("scalar", TWO)["y"] == -2
    assert not endless.done()
    endless.cancel()
    wait_until(server.is_idle)


@pytest.mark.grpc
def test_the_request_timeout_ends_a_run(start_server, tmp_path):
    server = start_server(
        zoo.write(tmp_path, "loop"), "--request-timeout=0.2", "--num_http_threads=1"
    )

    def is_answered(client):
        """On a busy machine even three steps may take too long."""
        try:
            assert client.infer("loop", {"steps": np.array([3])})["total"] == 3
        except Refused as refusal:
            assert refusal.status in (504, None) and "0.2 seconds" in refusal.message
            return False
        return True

    for make_client in CLIENTS.values():
        client = make_client(server)
        with refused(504, "0.2 seconds"):
            client.infer("loop", zoo.ENDLESS)
        wait_until(functools.partial(is_answered, client))  # The only slot is free again.


@pytest.mark.parametrize("kind", [TensorProtoBinary, TensorProtoGrpc])
@pytest.mark.grpc
def test_sigterm_lets_a_request_in_flight_finish(start_server, tmp_path, kind):
    server = start_server(zoo.write(tmp_path, "loop"), "--num-http-threads=1")
    (worker,), steps = server.workers(), 100_000
    # An endless run holds the only slot, so the request cannot end before the test lets it.
    with ThreadPoolExecutor() as callers, server.calling("loop", zoo.ENDLESS) as endless:
        call = callers.submit(kind(server, raw=True).infer, "loop", {"steps": np.array([steps])})
        wait_until(lambda: metric(server.http, "onnxserve_queue_depth", model="loop") == 1)
        server.process.terminate()
        listening = (psutil.CONN_LISTEN, server.http_endpoint[1])
        wait_until(
            lambda: all((it.status, it.laddr.port) != listening for it in worker.net_connections())
        )
        assert not call.done() and not endless.done()
        endless.cancel()
        assert_same(call.result(), {"total": np.array([steps], np.float32)})
    assert server.process.wait(timeout=20) == 0


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.parametrize("cores", [1, 2])
def test_threads_follow_the_affinity_mask(start_server, tmp_path, cores):
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    pinned = (
        f"import os, sys; os.sched_setaffinity(0, {allowed}); os.execv(sys.argv[1], sys.argv[1:])"
    )
    path = zoo.save(zoo.matmul(512), tmp_path / "m.onnx")
    server = start_server(path, command=(sys.executable, "-c", pinned, *COMMAND))
    session = server.http.get("/v1/models/m/metadata").json()["session"]
    assert (session["intra_op_num_threads"], session["concurrency"]) == (cores, cores)
    (worker,) = server.workers()
    assert all(os.sched_getaffinity(thread.id) == set(allowed) for thread in worker.threads())
