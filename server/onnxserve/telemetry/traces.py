"""OpenTelemetry spans. An extra, imported only under --tracing.

The SDK reads most of its `OTEL_*` variables itself. Those that choose the exporter and the
propagators it leaves to its launcher, so they are read here.
"""

import logging
import os
import threading
from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points
from itertools import pairwise
from typing import Any

from opentelemetry import trace
from opentelemetry.propagators.composite import CompositePropagator
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from onnxserve import __version__
from onnxserve.core.errors import StartupFailed, quoted, quoted_list
from onnxserve.telemetry.clock import epoch_offset_ns

_STAGES = ("decode", "queue", "run", "encode")
_FLUSH_LIMIT_S = 2.0
_MAX_ID_CHARACTERS = 300
# Outcomes that are the caller's own doing leave a server's span unmarked.
_OWN_FAULTS = ("error", "overloaded", "deadline")
_EXPORTERS, _PROPAGATORS = "opentelemetry_traces_exporter", "opentelemetry_propagator"
_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")


class Trace:
    def __init__(self, tracer: trace.Tracer, span: trace.Span) -> None:
        trace_id = span.get_span_context().trace_id  # 0 under OTEL_SDK_DISABLED.
        self.id = trace.format_trace_id(trace_id) if trace_id else ""
        self._tracer = tracer
        self._span = span

    def add_inference(self, model: str, version: int, times_ns: Sequence[int]) -> None:
        if not self._span.is_recording():
            return
        self._span.set_attributes({"onnxserve.model": model, "onnxserve.version": version})
        parent = trace.set_span_in_context(self._span)
        to_epoch_ns = epoch_offset_ns()
        for name, (start_ns, end_ns) in zip(_STAGES, pairwise(times_ns), strict=False):
            stage = self._tracer.start_span(name, parent, start_time=start_ns + to_epoch_ns)
            stage.end(end_ns + to_epoch_ns)

    def add_sequence(self, sequence_id: str) -> None:
        self._span.set_attribute("onnxserve.sequence_id", sequence_id)

    def add_call(self, model: str, version: int, start_ns: int, end_ns: int) -> None:
        if self._span.is_recording():
            to_epoch_ns = epoch_offset_ns()
            self._tracer.start_span(
                "step",
                trace.set_span_in_context(self._span),
                attributes={"onnxserve.model": model, "onnxserve.version": version},
                start_time=start_ns + to_epoch_ns,
            ).end(end_ns + to_epoch_ns)

    def end(self, outcome: str, status: int | None) -> None:
        self._span.set_attribute("onnxserve.outcome", outcome)
        if status is not None:
            self._span.set_attribute("http.response.status_code", status)
        if outcome in _OWN_FAULTS:
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()


class Tracer:
    def __init__(self) -> None:
        """Raises StartupFailed for a variable that cannot be followed."""
        is_named = os.environ.get("OTEL_SERVICE_NAME") or "service.name=" in os.environ.get(
            "OTEL_RESOURCE_ATTRIBUTES", ""
        )
        resource = Resource.create({} if is_named else {"service.name": "onnxserve"})
        propagators = _chosen("OTEL_PROPAGATORS", "tracecontext")
        self._propagator = CompositePropagator(
            [_plugin(_PROPAGATORS, name, "OTEL_PROPAGATORS")() for name in propagators]
        )
        try:
            self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            for name in _chosen("OTEL_TRACES_EXPORTER", "otlp"):
                self._provider.add_span_processor(BatchSpanProcessor(_exporter(name)))
        except (ValueError, OSError) as error:
            raise StartupFailed(f"--tracing cannot follow the OTEL_* variables: {error}") from None
        self._tracer = self._provider.get_tracer("onnxserve", __version__)

    def begin(self, route: str, request_id: str, headers: Mapping[bytes, bytes]) -> Trace:
        carrier = {key.decode("latin-1"): text.decode("latin-1") for key, text in headers.items()}
        attributes = {"onnxserve.request_id": request_id}
        if given_id := carrier.get("x-request-id"):
            attributes["onnxserve.x_request_id"] = given_id[:_MAX_ID_CHARACTERS]
        context = self._propagator.extract(carrier)
        span = self._tracer.start_span(route, context, trace.SpanKind.SERVER, attributes)
        return Trace(self._tracer, span)

    def close(self) -> None:
        # The exporter retries for much longer than a shutdown may take.
        flushing = threading.Thread(target=self._provider.force_flush, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_LIMIT_S)


def _chosen(variable: str, default: str) -> list[str]:
    listed = (os.environ.get(variable, "").strip() or default).lower().split(",")
    names = [name for name in dict.fromkeys(map(str.strip, listed)) if name]
    is_disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    return [] if is_disabled or "none" in names else names


def _exporter(name: str) -> SpanExporter:
    variable = "OTEL_TRACES_EXPORTER"
    if name == "otlp":
        given = (each for each in _PROTOCOL_VARIABLES if os.environ.get(each, "").strip())
        variable = next(given, variable)
        protocol = os.environ[variable].strip() if variable in _PROTOCOL_VARIABLES else ""
        if not (name := _OTLP_EXPORTERS.get(protocol.lower() or "http/protobuf", "")):
            raise StartupFailed(f"{variable} is {quoted(protocol)}; expected http/protobuf or grpc")
    exporter: SpanExporter = _plugin(_EXPORTERS, name, variable)()
    return exporter


def _plugin(group: str, name: str, variable: str) -> Any:
    installed = entry_points(group=group)
    if name not in installed.names:
        raise StartupFailed(
            f"{variable} asks for {quoted(name)}, which is not installed; install OpenTelemetry's "
            f"package for it, or choose from {quoted_list(sorted(installed.names))}"
        )
    return installed[name].load()


# They quote a caller's malformed `tracestate` or `baggage` at length, once for each request.
for _name in ("opentelemetry.trace.span", "opentelemetry.baggage"):
    logging.getLogger(_name).setLevel(logging.ERROR)
