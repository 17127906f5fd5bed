"""Watches requests for the transports: counts refusals, and feeds the access log and traces."""

import asyncio
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from onnxserve.core.names import REQUEST_ID_HEADER
from onnxserve.telemetry.forwarding import Network, Proxies
from onnxserve.telemetry.logs import log_requests

if TYPE_CHECKING:
    from onnxserve.flow.payloads import PayloadLog
    from onnxserve.telemetry.traces import Trace, Tracer

_MAX_LOGGED_CHARACTERS = 300
# Each write wakes the log's thread, which costs as much as a small request.
_GATHER_S = 0.01


class Watch:
    """One request, or one stream of them, while the access log or tracing is on."""

    __slots__ = ("_began", "_fields", "_observer", "_trace")

    def __init__(
        self, observer: "Observer", fields: dict[str, object], trace: "Trace | None"
    ) -> None:
        self._observer = observer
        self._fields = fields
        self._trace = trace
        self._began = time.monotonic()

    def note_inference(self, model: str, version: int, times_ns: Sequence[int]) -> None:
        """`times_ns` are the bounds of the stages that it reached, on the monotonic clock."""
        self._fields["model"], self._fields["version"] = model, version
        if self._trace:
            self._trace.add_inference(model, version, times_ns)

    def note_sequence(self, sequence_id: str) -> None:
        self._fields["sequence_id"] = sequence_id
        if self._trace:
            self._trace.add_sequence(sequence_id)

    def note_call(self, model: str, version: int, start_ns: int, end_ns: int) -> None:
        """Of another model, by an ensemble or by Python code."""
        if self._trace:
            self._trace.add_call(model, version, start_ns, end_ns)

    def end(self, outcome: str, status: int | None = None) -> None:
        """Error messages stay out of both, since they may quote a tensor's values."""
        if self._trace:
            self._trace.end(outcome, status)
        fields = self._fields
        fields["outcome"] = outcome
        if status:
            fields["status"] = status
        fields["duration_ms"] = int((time.monotonic() - self._began) * 1e6) / 1000
        self._observer.log(fields)


class Observer:
    """For the event loop only."""

    def __init__(
        self,
        has_access_log: bool,
        tracer: "Tracer | None",
        payloads: "PayloadLog | None" = None,
        trusted_proxies: Collection[Network] = (),
    ) -> None:
        self.is_watching = has_access_log or tracer is not None
        self.refused: Counter[str] = Counter()  # Inference requests that reached no model.
        self.payloads = payloads
        self._proxies = Proxies(trusted_proxies)
        self._has_access_log = has_access_log
        self._tracer = tracer
        self._unlogged: list[dict[str, object]] = []

    def watch(
        self, request_id: str, path: str, peer: str, headers: Mapping[bytes, bytes], route: str
    ) -> Watch:
        """Call it for every request if `is_watching`. Only one with a `route` is traced.

        That is a pattern such as `POST /v2/models/{name}/infer`, or a gRPC method's path.
        """
        fields: dict[str, object] = {"request_id": request_id}
        if given_id := headers.get(REQUEST_ID_HEADER):
            fields["x_request_id"] = given_id[:_MAX_LOGGED_CHARACTERS].decode("latin-1")
        if client_id := headers.get(b"x-ms-client-request-id"):
            fields["client_request_id"] = client_id[:_MAX_LOGGED_CHARACTERS].decode("latin-1")
        trace = None
        if self._tracer and route:
            trace = self._tracer.begin(route, request_id, headers)
            if trace.id:
                fields["trace_id"] = trace.id
        if peer:
            fields["peer"] = self._proxies.caller(peer, headers)
        fields["path"] = path[:_MAX_LOGGED_CHARACTERS]
        return Watch(self, fields, trace)

    def log(self, fields: dict[str, object]) -> None:
        """Lines that come within a moment are written together."""
        if self._has_access_log:
            if not self._unlogged:
                asyncio.get_running_loop().call_later(_GATHER_S, self._write_log)
            self._unlogged.append(fields)

    def close(self) -> None:
        """Blocks briefly, to send the last lines and spans."""
        self._write_log()
        if self.payloads:
            self.payloads.close()
        if self._tracer:
            self._tracer.close()

    def _write_log(self) -> None:
        requests, self._unlogged = self._unlogged, []
        if requests:
            log_requests(requests)
