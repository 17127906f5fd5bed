"""Metrics, logs and traces, as their readers see them."""

import http.server
import json
import os
import pty
import subprocess
import threading
import time

import numpy as np
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from support import v2, zoo
from support.clients import CLIENTS
from support.folders import write
from support.metrics import metric
from support.pipelines import answer, put_chain, put_code
from support.refusals import refused
from support.sequences import put_total, step
from support.server import COMMAND, FREE_PORTS, wait_until
from support.stubs import InferenceStub

pytestmark = pytest.mark.slow

ROW = {"x": np.full((2, 4), 1234.5, np.float32)}
ODD = 'a"b {x}'
# At its exit a server waits only briefly for its last spans to be sent.
PROMPT_EXPORT = {"OTEL_BSP_SCHEDULE_DELAY": "20"}


def scrape(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def value(samples, name, **labels):
    found = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
    assert found, f"no {name} with {labels}"
    return sum(found)


@pytest.mark.grpc
def test_metrics(start_server, tmp_path):
    zoo.save(zoo.matmul(4), tmp_path / f"{ODD}.onnx")
    zoo.write(tmp_path, "loop")
    write(tmp_path / "broken.onnx", "nothing")
    (tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    write(tmp_path / os.fsdecode(b"caf\xe9") / "config.yaml", "warmup: maybe")
    server = start_server(tmp_path, "--triton-metrics", "--num-http-threads=1")
    for name in ("v2-grpc-raw", "v2-rest-json", "plain-json", "tensorproto-grpc-raw"):
        client = CLIENTS[name](server)
        client.infer(ODD, ROW)
        with refused(400):
            client.infer(ODD, {"x": np.zeros((1, 5), np.float32)})
        with refused(404):
            client.infer("made-up", ROW)
    with server.calling("loop", zoo.ENDLESS), server.calling("loop", zoo.ENDLESS):
        wait_until(lambda: value(scrape(server), "onnxserve_queue_depth", model="loop") == 1)
    cancelled = {"model": "loop", "outcome": "cancelled"}
    wait_until(lambda: metric(server.http, "onnxserve_requests_total", **cancelled) == 2)
    wait_until(server.is_idle)

    # The parser adds `_total` to Triton's names, so their true form is checked in the text.
    text = server.http.get("/metrics").text
    assert "\n# TYPE nv_inference_count counter\nnv_inference_count{" in text
    assert "_created" not in text
    before = scrape(server)
    assert not any("made-up" in sample.labels.values() for sample in before)
    for name, labels, expected in [
        ("onnxserve_requests_total", {"model": ODD, "dialect": "v2", "outcome": "success"}, 2),
        ("onnxserve_requests_total", {"dialect": "plain_json", "outcome": "invalid"}, 1),
        ("onnxserve_requests_total", {"model": "loop", "outcome": "cancelled"}, 2),
        ("onnxserve_refused_requests_total", {}, 4),
        ("onnxserve_request_duration_seconds_bucket", {"model": ODD, "le": "100"}, 4),
        ("onnxserve_queue_duration_seconds_count", {"model": ODD}, 4),
        ("onnxserve_run_duration_seconds_count", {"model": ODD}, 4),
        ("onnxserve_batch_rows_bucket", {"model": ODD, "le": "1"}, 0),
        ("onnxserve_batch_rows_bucket", {"model": ODD, "le": "2"}, 4),
        ("onnxserve_queue_depth", {}, 0),
        ("onnxserve_model_state", {"model": "broken", "state": "failed"}, 1),
        ("onnxserve_model_state", {"model": "caf\\udce9", "state": "failed"}, 1),
        ("onnxserve_model_state", {"state": "ready"}, 2),
        ("onnxserve_workers", {}, 1),
        ("nv_inference_count_total", {"model": ODD}, 8),
        ("nv_inference_request_failure_total", {"reason": "CANCELED"}, 2),
    ]:
        assert value(before, name, **labels) == expected, (name, labels)
    assert 0 < value(before, "onnxserve_model_load_seconds", model=ODD) < 60
    assert value(before, "process_resident_memory_bytes") > 50e6
    assert value(before, "process_cpu_seconds_total") > 0.4

    server.replace_worker()
    after = scrape(server)
    for sample in before:
        if sample.name.endswith(("_total", "_bucket", "_count", "_sum")):
            assert value(after, sample.name, **sample.labels) >= sample.value, sample


@pytest.mark.grpc
def test_the_access_log_is_json_and_holds_no_data_or_secret(start_server, tmp_path):
    model = zoo.save(zoo.matmul(4), tmp_path / "m.onnx")
    server = start_server(model, "--access-log", "--log-level=verbose", "--api-key=hush")
    headers = {"authorization": "Bearer hush", "x-ms-client-request-id": 'mine"}'}
    good = server.http.post("/score?key=hush", json={"instances": [[1234.5] * 4]}, headers=headers)
    server.http.post("/score", json={"instances": [["1234.5"] * 4]}, headers=headers)
    server.http.post(
        "/v1/models/a%0A%1B%E2%80%A8:predict", headers={"authorization": "Bearer hush2"}
    )
    InferenceStub(server.channel).ModelInfer(
        v2.grpc_request("m", ROW), metadata=list(headers.items())
    )

    wait_until(lambda: "ModelInfer" in server.errors())  # A line follows its reply.
    events = [json.loads(line) for line in server.errors().split("\n")[:-1]]
    lines = [event for event in events if event["message"] == "request"]
    assert [(each["outcome"], each.get("status"), each.get("model")) for each in lines] == [
        ("success", 200, "m"),
        ("invalid", 400, "m"),
        ("unauthenticated", 401, None),
        ("success", None, "m"),
    ]
    assert lines[0]["request_id"] == good.headers["x-ms-request-id"]
    assert lines[0]["client_request_id"] == lines[3]["client_request_id"] == 'mine"}'
    assert all("127.0.0.1" in each["peer"] for each in lines)
    assert lines[2]["path"] == "POST /v1/models/a\n\x1b\u2028:predict"
    assert "hush" not in server.errors() and "1234.5" not in server.errors()


def test_the_log_is_text_on_a_terminal(tmp_path):
    ours, theirs = pty.openpty()
    command = [*COMMAND, tmp_path, *FREE_PORTS, f"--cache-dir={tmp_path / '.cache'}"]
    with (
        os.fdopen(ours) as terminal,
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs) as process,
    ):
        line = terminal.readline()
        process.terminate()
    os.close(theirs)
    assert line.split(maxsplit=1)[1].startswith("WARNING no model was found")


@pytest.fixture
def receiver():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                self.server.spans += [
                    span for scope in resource.scope_spans for span in scope.spans
                ]
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans = []
        server.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


def test_each_step_and_call_has_a_span_also_if_it_fails(start_server, tmp_path, receiver):
    zoo.save(
        zoo.from_text("g (float[n, 3] x) => (float[n, 3] y) { y = Neg(x) }"), tmp_path / "g.onnx"
    )
    put_code(tmp_path / "code", "def predict(inputs, models): models['g'](inputs)")
    put_chain(tmp_path / "both", "g", "code")
    server = start_server(tmp_path, "--tracing", "--allow-python", env=receiver.env | PROMPT_EXPORT)
    assert answer(server, "both")[0] == 500
    wait_until(lambda: any(not span.parent_span_id for span in receiver.spans))
    server.process.terminate()
    assert server.process.wait(timeout=20) == 0

    (whole,) = [span for span in receiver.spans if not span.parent_span_id]
    steps = [span for span in receiver.spans if span.name == "step"]
    assert [span.attributes[0].value.string_value for span in steps] == ["g", "g", "code"]
    assert {span.parent_span_id for span in steps} == {whole.span_id}
    assert steps[2].start_time_unix_nano < steps[1].start_time_unix_nano


@pytest.mark.grpc
def test_spans_continue_the_callers_trace(start_server, tmp_path, receiver):
    server = start_server(
        zoo.save(zoo.matmul(4), tmp_path / "m.onnx"), "--tracing", env=receiver.env | PROMPT_EXPORT
    )
    began_ns = time.time_ns()
    parents = {digit * 32: f"00-{digit * 32}-{'c' * 16}-01" for digit in "ab"}
    rest, grpc = ({"traceparent": each} for each in parents.values())
    for headers in (
        rest,
        {"traceparent": f"00-{'d' * 32}-{'c' * 16}-00"},
    ):  # The last is unsampled.
        assert server.http.post("/score", json={"instances": [[1] * 4]}, headers=headers).is_success
    InferenceStub(server.channel).ModelInfer(v2.grpc_request("m", ROW), metadata=list(grpc.items()))
    server.http.get("/v2/health/ready")
    wait_until(lambda: sum(span.parent_span_id.hex() == "c" * 16 for span in receiver.spans) >= 2)
    server.process.terminate()
    assert server.process.wait(timeout=20) == 0

    assert {span.trace_id.hex() for span in receiver.spans} == set(parents)
    for trace_id in parents:
        *stages, whole = [span for span in receiver.spans if span.trace_id.hex() == trace_id]
        assert whole.parent_span_id.hex() == "c" * 16
        assert [(each.name, each.parent_span_id) for each in stages] == [
            (name, whole.span_id) for name in ("decode", "queue", "run", "encode")
        ]
        times = [
            at for each in stages for at in (each.start_time_unix_nano, each.end_time_unix_nano)
        ]
        assert times == sorted(times)
        for at_ns in (times[0], whole.start_time_unix_nano):
            assert began_ns - 10**7 < at_ns < time.time_ns()


def test_a_steps_span_names_its_sequence(start_server, tmp_path, receiver):
    server = start_server(put_total(tmp_path / "total"), "--tracing", env=receiver.env)
    assert step(server, "total", {"x": [[2]]}, 7, start=True) == [[2]]
    server.process.terminate()
    assert server.process.wait(timeout=20) == 0
    wait_until(lambda: receiver.spans)  # They were sent at the exit, and a thread takes them in.
    attributes = {each.key: each.value.string_value for each in receiver.spans[-1].attributes}
    assert attributes["onnxserve.sequence_id"] == "7"


def test_with_nothing_configured_it_connects_to_nothing(start_server, receiver):
    server = start_server("--demo", env=receiver.env)
    assert server.http.post("/score", json={"instances": [[1, 2, 3, 4]]}).is_success
    own_ports = {int(each.split(":")[1]) for each in (server.http_address, server.grpc_address)}
    (worker,) = server.workers()
    sockets = [*worker.net_connections(), *worker.parent().net_connections()]
    assert {each.laddr.port for each in sockets} == own_ports
    server.process.terminate()
    assert (server.process.wait(timeout=20), receiver.spans) == (0, [])
