"""Each limit gets a quick refusal, and the server serves on."""

import contextlib
import queue
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from support import v2, zoo
from support.clients import CLIENTS, post_legacy
from support.folders import write
from support.metrics import metric
from support.raw_http import RawConnection, head
from support.refusals import checked, refused
from support.server import Server, wait_until
from support.stubs import InferenceStub, pb

TWO = {"x": np.array(2, np.float32)}
MIB = 2**20


def assert_serves(server):
    assert server.http.get("/v2/health/ready").is_success
    reply = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == reply.SERVING
    assert CLIENTS["plain-json"](server).infer("scalar", TWO)["y"] == -2


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    models = tmp_path_factory.mktemp("tight")
    for name in ("scalar", "loop", "filled", "echo_int64"):
        zoo.write(models, name)
    write(models / "loop.yaml", "pool: {concurrency: 1}\nqueue: {max_requests: 2}")
    held = zoo.from_text(zoo.HOLDS_MEMORY)
    zoo.save(held, models / "holds.onnx")
    write(models / "holds.yaml", "pool: {concurrency: 2}\nqueue: {max_bytes: 24}")
    with Server(
        *(models, "--max-request-bytes=2MiB", "--max-buffered-bytes=3MiB", "--max-grpc-calls=2"),
        *("--max-run-memory=300MiB", "--max-reply-bytes=1MiB", "--max-request-values=100000"),
        "--max-header-bytes=4KiB",
    ) as server:
        yield server
        assert server.errors() == ""


@pytest.fixture(autouse=True)
def serves_afterwards(request):
    yield
    if "tight" in request.fixturenames:
        assert_serves(request.getfixturevalue("tight"))


@pytest.mark.grpc
def test_a_burst_of_grpc_calls_is_answered_or_refused_but_never_cancelled(start_server):
    server = start_server("--demo")
    infer = InferenceStub(server.channel).ModelInfer
    request = v2.grpc_request("iris", {"measurements": np.ones((1, 4), np.float32)})
    infer(request)
    (worker,) = server.workers()
    worker.suspend()  # So that they pile up.
    calls = [infer.future(request, timeout=60) for _ in range(3500)]
    worker.resume()
    assert {call.code().name for call in calls} - {"UNAVAILABLE"} == {"OK"}


@pytest.mark.grpc
def test_a_full_queue_refuses_and_starves_nobody_and_departed_callers_leave_it(tight):
    stub, endless = InferenceStub(tight.channel), v2.grpc_request("loop", zoo.ENDLESS)

    def wait_for_depth(depth):
        wait_until(lambda: metric(tight.http, "onnxserve_queue_depth", model="loop") == depth)

    calls = [stub.ModelInfer.future(endless)]
    tight.wait_until_busy()
    for depth in (1, 2):
        calls.append(stub.ModelInfer.future(endless))
        wait_for_depth(depth)
    reply = tight.http.post("/v1/models/loop:predict", json={"inputs": [1]})
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
    with refused(503, "queue.max_requests"):
        stub.ModelInfer(endless)
    with refused(503, "queue.max_requests"):  # Decoding it would have found the unknown input.
        stub.ModelInfer(v2.grpc_request("loop", TWO))
    assert_serves(tight)
    for call in calls:
        call.cancel()
    wait_for_depth(0)
    wait_until(tight.is_idle)
    assert tight.http.post("/v1/models/loop:predict", json={"inputs": [1]}).is_success


def test_a_queue_is_bounded_in_bytes(tight):
    endless = {"shape": np.array([1])} | zoo.ENDLESS
    with (
        tight.calling("holds", endless),
        tight.calling("holds", endless),
        refused(503, "queue.max_bytes"),
    ):
        CLIENTS["v2-grpc-raw"](tight).infer("holds", endless)
    wait_until(tight.is_idle)


@pytest.mark.grpc
def test_a_grpc_deadline_ends_the_run(tight):
    with refused(504):
        InferenceStub(tight.channel).ModelInfer(v2.grpc_request("loop", zoo.ENDLESS), timeout=0.2)
    wait_until(tight.is_idle)


def test_a_request_that_would_start_too_late_is_refused_at_once(start_server, tmp_path):
    server = start_server(zoo.write(tmp_path, "loop"), "--num-http-threads=1")
    client = CLIENTS["v2-grpc-raw"](server)
    for _ in range(8):
        client.infer("loop", {"steps": np.array([20_000])})
    hurried = v2.grpc_request(
        "loop", {"steps": np.array([1])}, parameters={"timeout": {"int64_param": 2000}}
    )
    with (
        server.calling("loop", zoo.ENDLESS),
        refused(503, "too busy to answer within 0.002 seconds"),
    ):
        client.send(hurried)


@pytest.mark.grpc
def test_bodies_that_are_still_arriving_count_and_small_requests_pass_them(tight):
    start = head("/v2/models/scalar/infer", f"Content-Length: {2 * MIB}")
    large = {"x": np.zeros(MIB // 8 + 10_000, np.int64)}

    def status_of_large():
        return tight.http.post("/v2/models/scalar/infer", content=bytes(MIB + 100_000)).status_code

    def lacks_room():
        """It sends no body, which could take the room before the slow one has."""
        lines = f"Content-Length: {MIB + 100_000}", "Expect: 100-continue"
        with RawConnection(tight) as asking:
            asking.send(head("/v2/models/scalar/infer", *lines))
            return asking.reply()[0] == 503

    with RawConnection(tight) as slow:
        slow.send(start + bytes(2 * MIB - 1))
        wait_until(lacks_room)
        assert status_of_large() == 503
        with refused(503, "--max-buffered-bytes"):
            CLIENTS["v2-grpc-raw"](tight).infer("echo_int64", large)
        assert_serves(tight)
    wait_until(lambda: status_of_large() == 400)


@pytest.mark.grpc
def test_grpc_calls_that_send_nothing_are_bounded(tight):
    never = queue.Queue()
    infer = tight.channel.stream_unary("/inference.GRPCInferenceService/ModelInfer")
    calls = [infer.future(iter(never.get, None)) for _ in range(3)]
    (turned_away,) = wait_until(lambda: [call for call in calls if call.done()])
    assert turned_away.code() == grpc.StatusCode.UNAVAILABLE
    assert_serves(tight)
    for _ in calls:
        never.put(None)
    assert [call.code() for call in calls].count(grpc.StatusCode.INVALID_ARGUMENT) == 2


@pytest.mark.grpc
def test_health_watches_that_send_nothing_make_room_for_real_probes(tight):
    never = queue.Queue()
    watch = tight.channel.stream_unary("/grpc.health.v1.Health/Watch")
    calls = [watch.future(iter(never.get, None)) for _ in range(5)]
    wait_until(lambda: sum(call.done() for call in calls) == 3)
    assert_serves(tight)
    for _ in calls:
        never.put(None)
    assert [call.code() for call in calls].count(grpc.StatusCode.DEADLINE_EXCEEDED) >= 3


def test_replies_that_nobody_reads_are_bounded(start_server, tmp_path):
    flags = ("--max-request-bytes=1MiB", "--max-buffered-bytes=1MiB")
    server, body = start_server(zoo.write(tmp_path, "filled"), *flags), b'{"inputs": [10000000]}'
    with RawConnection(server) as unread:
        unread.send(head("/score", f"Content-Length: {len(body)}") + body)
        assert unread.has_reply(within_s=30)
        assert server.http.post("/score", json={"inputs": [100_000]}).status_code == 503
        assert server.http.post("/score", json={"inputs": [1]}).is_success
        assert unread.reply()[0] == 200
        wait_until(lambda: server.http.post("/score", json={"inputs": [100_000]}).is_success)


def test_a_run_over_the_memory_cap_is_refused_and_memory_comes_back(tight):
    client, (worker,) = CLIENTS["v2-grpc-raw"](tight), tight.workers()
    before = worker.memory_info().rss
    with refused(413, "--max-run-memory"):
        client.infer("filled", {"shape": np.array([10**9])})
    with refused(413, "--max-reply-bytes"):
        client.infer("filled", {"shape": np.array([250 * MIB // 4])})
    assert client.infer("filled", {"shape": np.array([2])})["y"].tolist() == [0, 0]
    wait_until(lambda: worker.memory_info().rss < before + 50 * MIB)


def test_a_run_that_hit_the_cap_beside_another_is_tried_again_alone(tight):
    inputs = {"shape": np.array([200 * MIB // 4]), "steps": np.array([20_000])}
    with ThreadPoolExecutor() as callers:
        calls = [
            callers.submit(CLIENTS["v2-rest-json"](tight).infer, "holds", inputs) for _ in range(2)
        ]
    assert [call.result()["y"].tolist() for call in calls] == [[20_000]] * 2


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (b'{"instances": [' + b"0," * 100_001 + b"0]}", "application/json"),
        (b'{"instances": [' + b"[]," * 30_000 + b"[]]}", "application/json"),
        (
            pb.PredictRequest(inputs={"x": {"int64_data": [0] * 200_000}}).SerializeToString(),
            "application/x-protobuf",
        ),
        (
            pb.PredictRequest(inputs={"x": {"external_data": [{}] * 100_000}}).SerializeToString(),
            "application/x-protobuf",
        ),
    ],
    ids=["numbers", "lists", "varints", "messages"],
)
def test_a_body_that_parsing_would_multiply(tight, body, content_type):
    with refused(413, "--max-request-values"):
        post_legacy(tight, "/v1/models/echo_int64:predict", body, content_type)


def test_raw_data_is_not_counted_in_values(tight):
    x = np.arange(120_000)
    assert CLIENTS["tensorproto-grpc-raw"](tight).infer("echo_int64", {"x": x})["x"].size == x.size


def test_too_many_tensors(server):
    body = {"inputs": {"items": [[]] * 10_001, "last": [1]}}
    with refused(413, "the limit is 10000"):
        checked(server.http.post("/v1/models/sequence:predict", json=body))


@pytest.mark.grpc
def test_headers_over_the_limit(tight):
    assert tight.http.get("/", headers={"x-long": "x" * 5000}).status_code == 431
    with refused(413):
        request = v2.grpc_request("scalar", TWO)
        InferenceStub(tight.channel).ModelInfer(request, metadata=[("x-long", "x" * 5000)])


@pytest.mark.grpc
def test_slow_and_idle_connections_are_closed(start_server, tmp_path):
    # Prompt callers too must beat these, also on a machine that stands still for two seconds.
    server = start_server(
        zoo.write(tmp_path, "scalar"), "--receive-timeout=3.5", "--idle-timeout=3"
    )
    never = queue.Queue()
    silent_call = server.channel.stream_unary("/inference.GRPCInferenceService/ModelInfer").future(
        iter(never.get, None)
    )
    with (
        RawConnection(server) as idle,
        RawConnection(server) as in_head,
        RawConnection(server) as in_body,
    ):
        in_body.send(head("/score", "Content-Length: 1000"))
        # One byte a second, for as long as the server listens.
        for byte in b"POST /score HTTP/1.1"[:10]:
            if in_head.has_reply(within_s=0) and in_body.has_reply(within_s=0):
                break
            for slow in (in_head, in_body):
                if not slow.has_reply(within_s=0):
                    slow.send(bytes([byte]))
            in_head.has_reply(within_s=1)
        assert (in_head.reply()[0], in_body.reply()[0]) == (408, 408)
        assert idle.is_closed() and in_head.is_closed()
    assert silent_call.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    never.put(None)
    assert_serves(server)


def test_past_the_connection_limit_only_probes_are_answered(start_server, tmp_path):
    server = start_server(zoo.write(tmp_path, "scalar"), "--max-connections=3")
    with contextlib.ExitStack() as held:
        for _ in range(3):
            held.enter_context(RawConnection(server))
        with refused(503, "--max-connections"):
            CLIENTS["plain-json"](server).infer("scalar", TWO)
        assert server.http.get("/v2/health/ready").is_success
    wait_until(lambda: server.http.get("/v1/models").is_success)
