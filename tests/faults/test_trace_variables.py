"""The OTEL_* variables that the SDK leaves to whoever sets it up."""

import concurrent.futures
import importlib

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as pb
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from onnxserve.core.errors import StartupFailed
from onnxserve.telemetry import traces
from support.server import wait_until

pytestmark = pytest.mark.slow

CALLERS_TRACE = "a" * 32
HEADERS = {b"traceparent": f"00-{CALLERS_TRACE}-{'c' * 16}-01".encode()}


@pytest.fixture
def tracer_with(monkeypatch):
    """Gives a tracer, and the modules of its exporters."""
    processors = []

    def make(**variables):
        exporters = []

        def note(exporter):
            exporters.append(type(exporter).__module__)
            processors.append(BatchSpanProcessor(exporter))
            return processors[-1]

        monkeypatch.setattr(traces, "BatchSpanProcessor", note)
        for name, text in variables.items():
            monkeypatch.setenv(f"OTEL_{name}", text)
        return traces.Tracer(), exporters

    yield make
    for each in processors:
        each.shutdown()


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({}, ["proto.http"]),
        ({"TRACES_EXPORTER": "", "EXPORTER_OTLP_PROTOCOL": ""}, ["proto.http"]),
        ({"TRACES_EXPORTER": "none", "EXPORTER_OTLP_PROTOCOL": "unused"}, []),
        ({"SDK_DISABLED": "True"}, []),
        ({"TRACES_EXPORTER": "Console, otlp"}, ["sdk.trace", "proto.http"]),
        (
            {"EXPORTER_OTLP_PROTOCOL": "grpc", "EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"},
            ["proto.http"],
        ),
    ],
)
def test_the_exporters(tracer_with, variables, words):
    _, exporters = tracer_with(**variables)
    assert all(word in exporter for word, exporter in zip(words, exporters, strict=True))


@pytest.mark.parametrize(
    ("chosen", "is_continued"), [("baggage,tracecontext", True), ("none", False)]
)
def test_the_propagators(tracer_with, chosen, is_continued):
    tracer, _ = tracer_with(TRACES_EXPORTER="none", PROPAGATORS=chosen)
    assert (tracer.begin("POST /score", "1", HEADERS).id == CALLERS_TRACE) == is_continued


@pytest.mark.parametrize(
    ("name", "text"),
    [("TRACES_EXPORTER", "zipkin"), ("EXPORTER_OTLP_PROTOCOL", "http/json"), ("PROPAGATORS", "b3")],
)
def test_what_cannot_be_followed_stops_the_start(tracer_with, name, text):
    with pytest.raises(StartupFailed, match=f"OTEL_{name} .*'{text}'"):
        tracer_with(**{name: text})


def test_spans_go_out_over_grpc(start_server):
    pytest.importorskip("opentelemetry.exporter.otlp.proto.grpc")
    service = importlib.import_module(f"{pb.__name__}_grpc")
    names = []

    class Collector(service.TraceServiceServicer):
        def Export(self, request, _):
            for resource in request.resource_spans:
                names.extend(span.name for scope in resource.scope_spans for span in scope.spans)
            return pb.ExportTraceServiceResponse()

    collector = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(Collector(), collector)
    port = collector.add_insecure_port("127.0.0.1:0")
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
        "OTEL_BSP_SCHEDULE_DELAY": "50",
    }
    collector.start()
    try:
        server = start_server("--demo", "--tracing", env=env)
        assert server.http.post("/score", json={"instances": [[1, 2, 3, 4]]}).is_success
        wait_until(lambda: names == ["decode", "queue", "run", "encode", "POST /score"])
    finally:
        collector.stop(0)
