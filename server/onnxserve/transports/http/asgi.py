"""The HTTP routes as an ASGI app, for an engine. It does for an exchange what a connection does.

Messages are received and sent on the program's event loop, and the exchange runs on the engine's.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, MutableMapping
from dataclasses import replace
from typing import Any, TypeAlias
from urllib.parse import quote

import httptools

from onnxserve.codecs.error_bodies import plain_error_body
from onnxserve.control.bridge import Bridge
from onnxserve.core.errors import Unavailable
from onnxserve.flow.permit import FREE_BYTES, Permit
from onnxserve.flow.request import Reply
from onnxserve.transports.http.body import IncomingBody
from onnxserve.transports.http.connection import join_repeated
from onnxserve.transports.http.exchange import Exchange, HttpApp
from onnxserve.transports.http.router import MAX_REMEMBERED_BYTES
from onnxserve.transports.sites import SiteCheck, is_loopback

Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]
AsgiApp: TypeAlias = Callable[[Message, Receive, Send], Awaitable[None]]

ANY_ADDRESS = "0.0.0.0"


class AsgiRoutes:
    def __init__(self, app: HttpApp, bridge: Bridge) -> None:
        """`app` is for ANY_ADDRESS. Each request tells where it has really come in."""
        self._app = app
        self._app_on_loopback = replace(app, sites=SiteCheck(app.settings, "127.0.0.1"))
        self._bridge = bridge

    async def serve(self, scope: Message, receive: Receive, send: Send) -> None:
        is_local = is_loopback((scope.get("server") or [""])[0])
        call = _Call(self._app_on_loopback if is_local else self._app, self._bridge, scope)
        try:
            self._bridge.expect(call.reply, call.abandon)
            await call.serve(receive, send)
        except Unavailable as error:
            await send_reply(scope, send, refusal(503, str(error)))
        finally:
            self._bridge.forget(call.reply)


def refusal(status: int, message: str) -> Reply:
    headers = [(b"retry-after", b"1")] if status == 503 else []
    return Reply(plain_error_body(status, message), status=status, headers=headers)


async def send_reply(scope: Message, send: Send, reply: Reply) -> None:
    headers = [(b"content-length", b"%d" % len(reply.body)), *reply.headers]
    if reply.content_type:
        headers.append((b"content-type", reply.content_type))
    await send({"type": "http.response.start", "status": reply.status, "headers": headers})
    body = b"" if scope["method"] == "HEAD" else reply.body
    await send({"type": "http.response.body", "body": body})


class _Call:
    def __init__(self, app: HttpApp, bridge: Bridge, scope: Message) -> None:
        self._loop = asyncio.get_running_loop()
        self.reply: asyncio.Future[Reply | None] = (
            self._loop.create_future()
        )  # None if it has gone.
        self._app = app
        self._bridge = bridge
        self._scope = scope
        self._headers = _headers_of(scope)
        length = self._headers.get(b"content-length", b"")
        self._declared_bytes = int(length[:20]) if length.isdigit() else 0
        self._wants_body = asyncio.Event()
        self._exchange: Exchange | None = None
        self._is_abandoned = self._is_upload = False

    # On the program's loop.

    async def serve(self, receive: Receive, send: Send) -> None:
        """Raises Unavailable if the engine stops first."""
        listening = asyncio.create_task(self._listen(receive))
        try:
            if reply := await self.reply:
                await send_reply(self._scope, send, reply)
        finally:
            listening.cancel()
            self._bridge.to_engine(self.abandon)  # After a reply, that only ends its permit.

    async def _listen(self, receive: Receive) -> None:
        """Passes the body on, and then waits for the caller to leave."""
        outcome: Reply | Exception | None = None
        try:
            with contextlib.suppress(_CallerLeft):
                await self._receive_request(receive)
                await _next_chunk(receive)
                return  # A middleware repeats the body, so no disconnect will come.
        except _Refused as refused:
            outcome = refused.args[0]
        except TimeoutError:
            limit_s = self._app.settings.receive_timeout_s
            outcome = refusal(408, f"the request did not arrive within {limit_s:g} seconds")
        except Exception as error:  # It is the program's own, from a middleware.
            outcome = error
        self._bridge.settle(self.reply, outcome)

    async def _receive_request(self, receive: Receive) -> None:
        settings, headers = self._app.settings, self._headers
        if sum(map(len, (*headers, *headers.values()))) > settings.max_header_bytes:
            text = f"the request's headers are over the limit of {settings.max_header_bytes} bytes"
            raise _Refused(refusal(431, text))
        start, has_more = bytearray(), True
        async with asyncio.timeout(settings.receive_timeout_s) as timeout:
            # A large body is not read before its key, and the room for it, have been checked.
            if self._declared_bytes <= FREE_BYTES and b"expect" not in headers:
                while has_more and len(start) <= FREE_BYTES:
                    chunk, has_more = await _next_chunk(receive)
                    start += chunk
            self._bridge.to_engine(self._begin, bytes(start), has_more)
            while has_more:
                await self._wants_body.wait()
                self._wants_body.clear()
                if self._is_upload:  # It may take as long as it needs, while it comes.
                    timeout.reschedule(self._loop.time() + settings.receive_timeout_s)
                chunk, has_more = await _next_chunk(receive)
                self._bridge.to_engine(self._add, chunk, has_more)

    # On the engine's loop.

    def abandon(self) -> None:
        self._is_abandoned = True
        exchange, self._exchange = self._exchange, None
        if exchange:
            exchange.abandon()

    def _begin(self, start: bytes, has_more: bool) -> None:
        if self._is_abandoned:
            return
        app, scope = self._app, self._scope
        mount_path, target = _mount_and_target(scope)
        find = app.router.remembered if len(target) <= MAX_REMEMBERED_BYTES else app.router.find
        try:
            found = find(scope["method"].encode(), target)
        except httptools.HttpParserInvalidURLError:
            self._send(refusal(400, "the request's address is not valid"), b"")
            return
        permit, self._is_upload = Permit(app.budget), found.route.is_upload
        self._exchange = exchange = Exchange(app, self._send, permit, found, self._headers, True)
        exchange.mount_path = mount_path
        if has_more or len(start) > FREE_BYTES:
            exchange.incoming = IncomingBody(
                self._declared_bytes, permit, False, self._ask_for_body
            )
            exchange.incoming.add(start)
            if not has_more:
                exchange.incoming.finish()
        else:
            exchange.body = start
        exchange.begin("", is_over_connection_limit=False)

    def _add(self, chunk: bytes, has_more: bool) -> None:
        if incoming := self._exchange and self._exchange.incoming:
            incoming.add(chunk)
            if not has_more:
                incoming.finish()
            elif not incoming.is_full:
                self._ask_for_body()

    def _ask_for_body(self) -> None:
        self._bridge.send(self._loop, self._wants_body.set)

    def _send(self, reply: Reply, lines: bytes) -> None:
        more = [line.partition(b": ")[::2] for line in lines.splitlines()]
        own = Reply(reply.body, reply.content_type, reply.status, [*reply.headers, *more])
        self._bridge.settle(self.reply, own)


class _Refused(Exception):
    """Its argument is the reply."""


class _CallerLeft(Exception):
    pass


async def _next_chunk(receive: Receive) -> tuple[bytes, bool]:
    """Also whether more follow."""
    message = await receive()
    if message["type"] == "http.disconnect":
        raise _CallerLeft
    return message.get("body", b""), message.get("more_body", False)


def _headers_of(scope: Message) -> dict[bytes, bytes]:
    headers: dict[bytes, bytes] = {}
    repeated = []
    for name, value in scope["headers"]:
        if (name := name.lower()) in headers:
            repeated.append((name, value))
        else:
            headers[name] = value.rstrip()
    join_repeated(headers, repeated)
    return headers


def _mount_and_target(scope: Message) -> tuple[str, bytes]:
    """Some frameworks leave the mount's own path at the start of `path`, and some take it off."""
    mount_path, path = scope.get("root_path", "").rstrip("/"), scope["path"]
    if f"{path}/".startswith(f"{mount_path}/"):
        path = path.removeprefix(mount_path)
    target = quote(path or "/", safe="/:", errors="replace").encode()
    query = scope.get("query_string")
    return quote(mount_path, errors="replace"), target + b"?" + query if query else target
