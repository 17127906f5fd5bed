"""Watches requests for the transports: counts refusals, and feeds the access log and traces."""

import logging
import time
from collections import Counter
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from onnxserve.core.errors import outcome_of

if TYPE_CHECKING:
    from onnxserve.telemetry.traces import Trace, Tracer

access_log = logging.getLogger("onnxserve.access")

# The last members of a Caller, in order.
CALLER_HEADERS = ("x-ms-client-request-id", "traceparent", "tracestate")

_MAX_LOGGED_CHARACTERS = 300


class Caller(NamedTuple):
    """What is known of a request when it begins. All but its id and route is the caller's text."""

    request_id: str
    route: str  # Such as `POST /v2/models/{name}/infer`, or a gRPC method's path.
    path: str
    peer: str
    client_request_id: str
    traceparent: str
    tracestate: str


class Watch:
    """One request, or one stream of them, while the access log or tracing is on."""

    def __init__(self, caller: Caller, trace: "Trace | None", is_logged: bool) -> None:
        self._caller = caller
        self._trace = trace
        self._is_logged = is_logged
        self._began = time.monotonic()
        self._model: dict[str, object] = {}

    def note_inference(self, model: str, version: int, stages: dict[str, tuple[int, int]]) -> None:
        """`stages` are the start and end of each, in nanoseconds on the monotonic clock."""
        self._model = {"model": model, "version": version}
        if self._trace:
            self._trace.add_inference(model, version, stages)

    def end(self, outcome: str, status: int | None = None) -> None:
        """Error messages stay out of both, since they may quote a tensor's values."""
        caller = self._caller
        if self._trace:
            self._trace.end(outcome, status)
        if self._is_logged:
            fields = {
                "request_id": caller.request_id,
                "client_request_id": caller.client_request_id[:_MAX_LOGGED_CHARACTERS],
                "trace_id": self._trace.id if self._trace else "",
                "peer": caller.peer,
                "path": caller.path[:_MAX_LOGGED_CHARACTERS],
                **self._model,
                "outcome": outcome,
                "status": status,
                "duration_ms": round((time.monotonic() - self._began) * 1000, 3),
            }
            given = {key: value for key, value in fields.items() if value not in ("", None)}
            access_log.info("request", extra={"fields": given})


# How the service finds the watch of the request that it is serving.
CURRENT_WATCH: ContextVar[Watch | None] = ContextVar("watch", default=None)


class Observer:
    def __init__(self, has_access_log: bool, tracer: "Tracer | None") -> None:
        self.is_watching = has_access_log or tracer is not None
        self.refused: Counter[str] = Counter()
        self._has_access_log = has_access_log
        self._tracer = tracer

    def watch(self, caller: Caller, is_inference: bool) -> Watch:
        """Call it for every request if `is_watching`, and otherwise for none."""
        trace = self._tracer.begin(caller) if self._tracer and is_inference else None
        watch = Watch(caller, trace, self._has_access_log)
        CURRENT_WATCH.set(watch)
        return watch

    def note_failure(self, error: BaseException, is_inference: bool) -> str:
        """Gives its outcome."""
        outcome = outcome_of(error)
        if is_inference and not getattr(error, "is_counted", False):
            self.refused[outcome] += 1
        return outcome

    def close(self) -> None:
        """Blocks briefly, to send the last spans."""
        if self._tracer:
            self._tracer.close()
