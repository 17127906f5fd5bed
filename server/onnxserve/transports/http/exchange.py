"""Takes one request through a route: access, body, handler or flow, error mapping, headers."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from urllib.parse import quote

from onnxserve.config.settings import Settings
from onnxserve.core.errors import InvalidInput, Unavailable, outcome_of, request_too_large
from onnxserve.core.names import REQUEST_ID_HEADER
from onnxserve.core.tensors import INLINE_BYTES
from onnxserve.flow.codec import Codec
from onnxserve.flow.flow import Flow
from onnxserve.flow.permit import Budget, Permit
from onnxserve.flow.request import Origin, Reply, Request
from onnxserve.telemetry.observer import Observer
from onnxserve.transports import compression
from onnxserve.transports.access import Gate
from onnxserve.transports.endpoints import Access, new_request_id
from onnxserve.transports.http import cors
from onnxserve.transports.http.body import IncomingBody
from onnxserve.transports.http.router import Router, Target
from onnxserve.transports.sites import SiteCheck
from onnxserve.transports.statuses import refusal_for

_OPEN = Access.OPEN  # Looking an enum's member up costs as much as a call.
_STATUS_HEADERS = {503: b"retry-after: 1\r\n", 401: b"www-authenticate: Bearer\r\n"}


@dataclass(frozen=True, slots=True)
class HttpApp:
    """What all exchanges share."""

    router: Router
    flow: Flow
    settings: Settings
    budget: Budget
    gate: Gate
    sites: SiteCheck
    observer: Observer


class Exchange(Request):
    """One request on a connection, from its head to its reply."""

    headers: dict[bytes, bytes]
    incoming: IncomingBody | None = None  # Unless a small body simply gathers in `body`.
    is_complete = False
    mount_path = ""
    _task: asyncio.Task[None] | None = None
    _outcome = ""  # Of a refusal.

    def __init__(
        self,
        app: HttpApp,
        send: Callable[[Reply, bytes], None],
        permit: Permit,
        target: Target,
        headers: dict[bytes, bytes],
        keeps_alive: bool,
    ) -> None:
        """`send` takes the reply and its further header lines."""
        self._route, self.method, self.path, name, version, self.query, _ = target
        self.model_name, self.model_version = name, version
        self._app = app
        self._send = send
        self._request_id = new_request_id()
        self.permit = permit
        self.headers = headers
        self.keeps_alive = keeps_alive

    def begin(self, peer: str, is_over_connection_limit: bool) -> None:
        app, route, headers = self._app, self._route, self.headers
        handler = route.handler
        # A preflight carries no key, so it is answered ahead of the gate.
        if self.method == "OPTIONS" and (preflight := cors.preflight_reply(app.sites, headers)):
            self._send(preflight, cors.header_lines(app.sites, headers))
            return
        if app.observer.is_watching:
            pattern = f"POST {route.path}" if isinstance(handler, Codec) else ""
            # Without the query, where people put secrets.
            target = f"{self.method} {app.settings.root_path}{self.path}"
            self.watch = app.observer.watch(self._request_id, target, peer, headers, pattern)
        try:
            if route.access is not _OPEN:
                if is_over_connection_limit:
                    raise Unavailable("the server has too many connections (--max-connections)")
                app.sites.check(self.method, headers)
                if route.access in app.gate.guarded:
                    app.gate.check(route.access, headers.get(b"authorization"))
            if len(self.body) > app.settings.max_request_bytes and not route.is_upload:
                raise request_too_large(app.settings.max_request_bytes, "--max-request-bytes")
        except Exception as error:
            self._turn_away(error)
            return
        if isinstance(handler, Codec) and not (self.incoming or b"content-encoding" in headers):
            self.codec = handler
            app.flow.submit(self)
        else:
            self._task = asyncio.ensure_future(self._read_and_handle())

    def answer(self, reply: Reply) -> None:
        headers, route, lines = self.headers, self._route, b""
        if reply.status != 200:
            lines = _STATUS_HEADERS.get(reply.status, b"")
        elif b"accept-encoding" in headers and route.compresses_reply and not self._compress(reply):
            return
        if self.watch:
            own_outcome = "success" if reply.status < 400 else "refused"
            self.watch.end(self._outcome or own_outcome, reply.status)
            self.watch = None
        if self.served_version is not None:
            lines += b"x-model-version: %d\r\n" % self.served_version
        if route.sends_request_id:
            own_id = self._request_id.encode()
            # The parser lets no line break or other control character into a header's value.
            given_id = headers.get(REQUEST_ID_HEADER) or own_id
            lines += b"x-ms-request-id: %b\r\nx-request-id: %b\r\n" % (own_id, given_id)
            if headers.get(b"x-ms-client-request-id"):
                lines += b"x-ms-client-request-id: %b\r\n" % headers[b"x-ms-client-request-id"]
        if self._app.settings.cors_origins:
            lines += cors.header_lines(self._app.sites, headers)
        self._send(reply, lines)

    def refuse(self, error: Exception) -> None:
        status, _, message = refusal_for(error, self._request_id)
        own = self.codec.error_body(status, message) if hasattr(self, "codec") else None
        self._outcome = outcome_of(error)
        self.answer(Reply(own or self._route.error_body(status, message), status=status))

    def origin(self) -> Origin:
        query = self.query if self.route_codec.reads_query else b""
        return Origin("http", quote(self.path, safe="/:@"), self._request_id, query)

    def abandon(self) -> None:
        super().abandon()
        self.permit.release()
        if self._task:
            self._task.cancel()
            self._task = None  # A cancelled task keeps its frames, which refer to this object.
        if self.watch:
            self.watch.end("cancelled")

    async def upload(self) -> AsyncIterator[bytes]:
        max_bytes, flag = self._app.settings.max_upload_bytes, "--max-upload-bytes"
        if self.incoming:
            async for chunk in self.incoming.stream(max_bytes, flag):
                yield chunk
        elif len(self.body) > max_bytes:
            raise request_too_large(max_bytes, flag)
        else:
            yield self.body

    async def _read_and_handle(self) -> None:
        route, max_bytes = self._route, self._app.settings.max_request_bytes
        encoding = self.headers.get(b"content-encoding")
        try:
            if route.is_upload and encoding:
                raise InvalidInput("an upload cannot have a Content-Encoding")
            # Anyone may call an open route, so its body is not worth memory.
            if not route.is_upload and route.method != "GET" and route.access is not _OPEN:
                if self.incoming:
                    self.body = await self.incoming.read(max_bytes, "--max-request-bytes")
                if encoding:
                    self.body = await compression.decompressed(self.body, encoding, max_bytes)
                    self.permit.receive(len(self.body))
            if isinstance(route.handler, Codec):
                self.codec = route.handler
                self._app.flow.submit(self)
                return
            reply = await route.handler(self)
        except Exception as error:
            self._turn_away(error)
        else:
            self.answer(reply)

    def _compress(self, reply: Reply) -> bool:
        """Whether it is ready. A large one is answered again once it is."""
        if encoding := compression.reply_encoding(self.headers.pop(b"accept-encoding")):
            reply.headers = [*reply.headers, (b"content-encoding", encoding)]
            if len(reply.body) > INLINE_BYTES:
                self._task = asyncio.ensure_future(self._compress_large(reply, encoding))
                return False
            reply.body = compression.compress(reply.body, encoding)
        return True

    async def _compress_large(self, reply: Reply, encoding: bytes) -> None:
        reply.body = await asyncio.to_thread(compression.compress, reply.body, encoding)
        self.answer(reply)

    def _turn_away(self, error: Exception) -> None:
        if isinstance(self._route.handler, Codec):
            self._app.observer.refused[outcome_of(error)] += 1
        self.refuse(error)
