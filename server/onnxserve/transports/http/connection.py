"""One HTTP/1.1 connection, on httptools.

It is no ASGI server, because ASGI costs as much as the rest of a small request, cannot cheaply
tell that a caller has gone, and loses the body of a request that offers an upgrade.
"""

import asyncio
import functools
import random
import time
from collections import deque
from http import HTTPStatus
from typing import Any, cast

import httptools

from onnxserve.codecs.error_bodies import plain_error_body
from onnxserve.flow.permit import FREE_BYTES, Permit
from onnxserve.flow.request import Reply
from onnxserve.transports.http.body import IncomingBody
from onnxserve.transports.http.exchange import Exchange, HttpApp
from onnxserve.transports.http.router import MAX_REMEMBERED_BYTES
from onnxserve.transports.listener import (
    FULL_READ_BYTES,
    FULL_READS_PER_TURN,
    ListenedConnection,
    Listener,
)

# Below this, copying the body behind the head is cheaper than a second buffer.
_JOINED_WRITE_BYTES = 64 * 1024
# A caller that is refused early gets this long to finish sending, and so to read the refusal.
_LINGER_S = 10.0
_BRIEF_S = 2.0
_LAST_CALL_S = 0.5
_NEVER = float("inf")
_CLOSE = b"connection: close\r\n"


class _HeadTooLarge(Exception):
    pass


class Connection(ListenedConnection):
    def __init__(self, app: HttpApp, listener: Listener) -> None:
        self._app = app
        self._listener = listener
        self._limits = limits = app.settings
        self._exchanges: deque[Exchange] = deque()  # The first is answered; others are pipelined.
        self._is_answering = False
        self._arriving: Exchange | None = None
        self._headers: dict[bytes, bytes] = {}
        self._repeated: list[tuple[bytes, bytes]] = []
        self._target_pieces: list[bytes] = []
        self._body_pieces: list[bytes] = []
        # The parser calls these too, and so spares each request two calls of Python.
        self.on_url, self.on_body = self._target_pieces.append, self._body_pieces.append
        self._permit = Permit(app.budget)  # For the reply to each request with a small body.
        self._unparsed_bytes = 0  # Fed since the parser last finished a head or gave some body.
        self._fed_bytes = 0  # The same, as it stood when the piece that is being parsed came.
        self._is_reading = True
        self._full_reads = 0
        self._is_write_blocked = False
        self._unsent: Permit | None = None  # Of a large reply that the caller has yet to read.
        # Connections that were opened together should not all be reopened together.
        age_s = limits.max_connection_age_s * random.uniform(0.9, 1) or _NEVER
        self._last_request_after = time.monotonic() + age_s
        self._is_lingering = False
        self._receive_by = _NEVER
        self._close_at = time.monotonic() + limits.idle_timeout_s

    # Called by asyncio.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._peer = str((transport.get_extra_info("peername") or [""])[0])
        self._parser = self._new_parser()
        self._listener.connections.add(self)
        if len(self._listener.connections) > self._limits.max_connections:
            # It gets one quick request, which is answered if it is a health probe.
            self.is_over_limit, self._last_request_after = True, 0
            self._close_at = time.monotonic() + _BRIEF_S

    def connection_lost(self, exc: Exception | None) -> None:
        self._listener.connections.discard(self)
        self._release_unsent()
        while self._exchanges:
            self._exchanges.pop().abandon()
        self._arriving = None
        del self._parser  # It refers back to this object.

    def data_received(self, data: bytes) -> None:
        self._fed_bytes = self._unparsed_bytes = self._unparsed_bytes + len(data)
        try:
            try:
                self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                self._decline_upgrade(data[upgrade.args[0] :])
            if self._arriving:
                self._pass_body_on(self._arriving)
            if self._unparsed_bytes > self._limits.max_header_bytes:
                raise _HeadTooLarge
        except (httptools.HttpParserError, _HeadTooLarge) as error:
            if isinstance(error, _HeadTooLarge) or isinstance(error.__context__, _HeadTooLarge):
                limit = self._limits.max_header_bytes
                self._refuse(431, f"the request's headers are over the limit of {limit} bytes")
            else:
                self._refuse(400, "the request is not valid HTTP/1.1")
            return
        is_in_request = self._arriving or self._unparsed_bytes or self._target_pieces
        if is_in_request and self._receive_by == _NEVER and not self._is_lingering:
            self._receive_by = time.monotonic() + self._limits.receive_timeout_s
            if not (self.is_over_limit or self._is_write_blocked):
                self._close_at = _NEVER
        self._advance()
        if len(data) >= FULL_READ_BYTES:
            self._full_reads += 1
            if not self._full_reads % FULL_READS_PER_TURN and self._is_reading:
                self._is_reading = False
                self._transport.pause_reading()
                asyncio.get_running_loop().call_soon(self._advance)

    def pause_writing(self) -> None:
        self._is_write_blocked = True

    def resume_writing(self) -> None:
        self._is_write_blocked = False
        self._release_unsent()
        self._advance()

    # Called by the listener.

    def shutdown(self) -> None:
        """Closing at once would fail a request that is already on its way."""
        self._last_request_after = 0
        if not (self._exchanges or self._target_pieces or self._transport.get_write_buffer_size()):
            self._close_at = min(self._close_at, time.monotonic() + _LAST_CALL_S)

    def close_if_overdue(self, now: float) -> None:
        if now >= self._close_at:
            self._transport.abort()
        elif now >= self._receive_by:
            if self._exchanges and self._exchanges[0] is not self._arriving:
                # It waits behind a pipelined request, which is not the sender's slowness.
                self._receive_by = now + self._limits.receive_timeout_s
            else:
                limit_s = self._limits.receive_timeout_s
                self._refuse(408, f"the request did not arrive within {limit_s:g} seconds")
                self._close_at, self._receive_by = now + _LINGER_S, _NEVER

    # Called by the parser.

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name in self._headers:
            self._repeated.append((name, value))
        else:
            self._headers[name] = value.rstrip()

    def on_headers_complete(self) -> None:
        parser, headers, target = self._parser, self._headers, b"".join(self._target_pieces)
        if self._repeated:
            join_repeated(headers, self._repeated)
        if self._fed_bytes > self._limits.max_header_bytes:
            head_bytes = len(target) + sum(
                len(name) + len(text) + 4 for name, text in headers.items()
            )
            if head_bytes > self._limits.max_header_bytes:
                raise _HeadTooLarge
        if parser.should_upgrade():
            return
        router = self._app.router
        find = router.remembered if len(target) <= MAX_REMEMBERED_BYTES else router.find
        found = find(parser.get_method(), target)
        if found.host:  # A target in absolute form overrules the header (RFC 9112, 3.2.2).
            headers[b"host"] = found.host
        keeps_alive = parser.should_keep_alive() and parser.get_http_version() == "1.1"
        exchange = Exchange(self._app, self._send, self._permit, found, headers, keeps_alive)
        declared_bytes = int(headers.get(b"content-length", 0))
        if declared_bytes > FREE_BYTES or b"transfer-encoding" in headers or b"expect" in headers:
            awaits_continue = headers.get(b"expect", b"").lower() == b"100-continue"
            exchange.permit = Permit(self._app.budget)
            exchange.incoming = IncomingBody(
                declared_bytes, exchange.permit, awaits_continue, self._ask_for_body
            )
        self._exchanges.append(exchange)
        self._arriving, self._headers, self._unparsed_bytes = exchange, {}, 0
        self._target_pieces.clear()

    def on_message_complete(self) -> None:
        if not (exchange := self._arriving):
            return
        if exchange.incoming or self._is_lingering:
            self._pass_body_on(exchange)
            if exchange.incoming:
                exchange.incoming.finish()
            if self._is_lingering:
                self._transport.close()
        else:
            exchange.body += b"".join(self._body_pieces)
            self._body_pieces.clear()
        exchange.is_complete, self._arriving = True, None
        self._receive_by, self._unparsed_bytes = _NEVER, 0
        if self._headers:  # They are trailers.
            self._headers, self._repeated = {}, []

    def _pass_body_on(self, exchange: Exchange) -> None:
        if self._body_pieces:
            if exchange.incoming:
                exchange.incoming.add(b"".join(self._body_pieces))
            elif not self._is_lingering:
                exchange.body += b"".join(self._body_pieces)
            self._body_pieces.clear()
            self._unparsed_bytes = 0

    def _new_parser(self) -> httptools.HttpRequestParser:
        parser = httptools.HttpRequestParser(cast(Any, self))
        # Bytes after a request that says `close` are ignored, and do not cost it its reply.
        parser.set_dangerous_leniencies(lenient_data_after_close=True)
        return parser

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client and `curl --http2` offer h2c, at which the parser stops before the body.

        Such a request is parsed again, without its offer.
        """
        while True:
            if self._headers.pop(b"upgrade", None) is None:
                raise httptools.HttpParserError("CONNECT and HTTP/2 are not served")
            start = b"%b %b HTTP/1.1" % (self._parser.get_method(), b"".join(self._target_pieces))
            kept, self._headers = [b"%b: %b" % field for field in self._headers.items()], {}
            self._target_pieces.clear()
            data, self._parser = b"\r\n".join([start, *kept, b"", rest]), self._new_parser()
            try:
                self._parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                rest = data[upgrade.args[0] :]

    def _ask_for_body(self) -> None:
        if self._exchanges and (incoming := self._exchanges[0].incoming):
            if incoming.awaits_continue:
                incoming.awaits_continue = False
                self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            if incoming.is_streamed:  # An upload may take as long as it needs, while it comes.
                self._receive_by = time.monotonic() + self._limits.receive_timeout_s
        self._advance()

    def _advance(self) -> None:
        """Starts the next answer if it can, and reads only what there is room for."""
        exchanges, arriving = self._exchanges, self._arriving
        if exchanges and not (self._is_answering or self._is_write_blocked):
            first = exchanges[0]
            # A small body may as well come first: many clients write it apart from the head.
            if (first.is_complete or first.incoming) and not self._transport.is_closing():
                self._is_answering, self._close_at = True, _NEVER
                first.begin(self._peer, self.is_over_limit)
        is_full = len(exchanges) > 1 or (
            arriving and arriving.incoming and arriving.incoming.is_full
        )
        should_read = not is_full or self._is_lingering
        if should_read != self._is_reading and not self._transport.is_closing():
            self._is_reading = should_read
            (self._transport.resume_reading if should_read else self._transport.pause_reading)()

    def _send(self, reply: Reply, lines: bytes) -> None:
        """To the first exchange."""
        if self._transport.is_closing():
            return
        exchange, now = self._exchanges.popleft(), time.monotonic()
        is_last = now >= self._last_request_after or not self._listener.keeps_alive
        keeps_alive = exchange.keeps_alive and exchange.is_complete and not is_last
        self._write(reply, lines if keeps_alive else lines + _CLOSE, exchange.method != "HEAD")
        if exchange.permit.held_bytes:
            self._unsent = exchange.permit
            if not self._is_write_blocked:
                self._release_unsent()
        self._close_at = now + self._limits.idle_timeout_s
        if keeps_alive:
            self._is_answering = False
        elif exchange.is_complete or (exchange.incoming and exchange.incoming.awaits_continue):
            self._transport.close()
        else:
            self._is_lingering, exchange.incoming = True, None
            self._close_at = now + (_BRIEF_S if self.is_over_limit else _LINGER_S)
        if self._exchanges or not self._is_reading:
            # Not at once, so that a long pipeline neither deepens the stack nor holds the loop.
            asyncio.get_running_loop().call_soon(self._advance)

    def _release_unsent(self) -> None:
        if self._unsent:
            self._unsent.release()
            self._unsent = None

    def _refuse(self, status: int, message: str) -> None:
        """For input that cannot be parsed any further."""
        is_next = not self._exchanges or self._exchanges[0] is self._arriving
        if is_next and not self._is_lingering and not self._transport.is_closing():
            self._write(Reply(plain_error_body(status, message), status=status), _CLOSE, True)
        self._transport.close()

    def _write(self, reply: Reply, lines: bytes, has_body: bool) -> None:
        for header in reply.headers:
            lines += b"%b: %b\r\n" % header
        head = _head(reply.status, reply.content_type, self._listener.date)
        body = reply.body if has_body else b""
        if len(body) < _JOINED_WRITE_BYTES:
            self._transport.write(head % (len(reply.body), lines, body))
        else:
            self._transport.writelines((head % (len(body), lines, b""), body))


def join_repeated(headers: dict[bytes, bytes], repeated: list[tuple[bytes, bytes]]) -> None:
    values: dict[bytes, list[bytes]] = {}
    for name, value in repeated:
        values.setdefault(name, [headers[name]]).append(value.rstrip())
    headers.update({name: b", ".join(each) for name, each in values.items()})
    repeated.clear()


@functools.lru_cache(maxsize=64)
def _head(status: int, content_type: bytes | None, date: bytes) -> bytes:
    """With places for the length, further lines and the body."""
    typed = b"content-type: %b\r\n" % content_type if content_type else b""
    phrase = HTTPStatus(status).phrase.encode()
    start = b"HTTP/1.1 %d %b\r\ndate: %b\r\n%b" % (status, phrase, date, typed)
    return start.replace(b"%", b"%%") + b"content-length: %d\r\n%b\r\n%b"
