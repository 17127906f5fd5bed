"""Mounts the method table on our own HTTP/2 connections, which cost a tenth of grpcio's calls."""

import functools
import socket
from collections.abc import Callable, Sequence
from itertools import chain

from onnxserve.config.settings import Settings
from onnxserve.control.messages import TlsFiles
from onnxserve.core.errors import TooLarge, Unavailable, outcome_of, quoted
from onnxserve.flow.codec import Codec
from onnxserve.flow.permit import FREE_BYTES, Permit
from onnxserve.transports.endpoints import Access, GrpcMethod
from onnxserve.transports.grpc import framing
from onnxserve.transports.grpc.calls import Calls, end_watch, too_many_calls
from onnxserve.transports.grpc.http2 import Connection, Fields, Stream
from onnxserve.transports.grpc.nghttp2_calls import (
    InferenceCall,
    TaskCall,
    end_in_failure,
    first_headers,
    refuse_at_once,
)
from onnxserve.transports.listener import Listener

_ENCODINGS = (b"identity", b"gzip", b"deflate")
_GRPC_TYPE = b"application/grpc"
_GRPC_SUBTYPES = (_GRPC_TYPE + b"+", _GRPC_TYPE + b";")  # gRPC-Web is another protocol.
_NOT_GRPC = ((b":status", b"415"),)


class Nghttp2Server:
    def __init__(
        self,
        methods: Sequence[GrpcMethod],
        settings: Settings,
        calls: Calls,
        at_end_of_turn: Callable[[Callable[[], None]], None],
    ) -> None:
        self.settings = settings
        self.listener = Listener(settings, "h2")
        self.at_end_of_turn = at_end_of_turn
        self._methods = {method.path.encode(): method for method in methods}
        self._calls = calls
        self._arriving: dict[InferenceCall, float] = {}

    def use_tls(self, tls: TlsFiles) -> None:
        self.listener.use_tls(tls)

    async def start(self, bound: socket.socket) -> None:
        await self.listener.start(bound, functools.partial(Connection, self))

    async def drain(self) -> None:
        await self.listener.drain()

    def new_permit(self) -> Permit:
        return self._calls.new_permit()

    def open(self, connection: Connection, stream_id: int, fields: Fields) -> Stream | None:
        headers = dict(fields)
        method = self._methods.get(headers.get(b":path", b""))
        encoding = headers.get(b"grpc-encoding", b"identity")
        content_type = headers.get(b"content-type", b"")
        is_grpc = content_type == _GRPC_TYPE or content_type.startswith(_GRPC_SUBTYPES)
        if not is_grpc or headers[b":method"] != b"POST":
            connection.send(stream_id, _NOT_GRPC, (), ())
            return None
        if method is None or encoding not in _ENCODINGS:
            what, name = ("method", headers[b":path"]) if method is None else ("encoding", encoding)
            unknown = f"the {what} {quoted(name.decode('latin-1'))} is unknown"
            refuse_at_once(connection, stream_id, framing.status_trailers("UNIMPLEMENTED", unknown))
            return None
        call = self._calls.new_call(method, headers, None, connection.peer)
        codec = method.handler if encoding == b"identity" else None
        try:
            if connection.is_over_limit and method.access is not Access.OPEN:
                raise Unavailable("the server has too many connections (--max-connections)")
            if sum(map(len, chain(*fields))) > (limit_bytes := self.settings.max_header_bytes):
                raise TooLarge(f"the call's metadata is over the limit of {limit_bytes} bytes")
            if b"grpc-timeout" in headers:
                call.timeout_s = framing.timeout_s(headers[b"grpc-timeout"])
            if connection.backlog.held_bytes and method.is_inference:
                call.permit.require_room(FREE_BYTES + 1)  # Small replies too may pile up unread.
            if not isinstance(codec, Codec):
                return TaskCall(self._calls, connection, stream_id, method, call)
            self._calls.admit(method, call, 0)
        except Exception as error:
            if method.is_inference:
                self._calls.count_refusal(error)
            end_watch(call, outcome_of(error))
            end_in_failure(connection, stream_id, first_headers(method, call), call, error)
            return None
        request = InferenceCall(self._calls, self._arriving, connection, stream_id, method, call)
        request.codec = codec
        return request

    def end_of_read(self) -> None:
        """Only now, since most calls come whole, however many one read brings."""
        while len(self._arriving) > self.settings.max_grpc_calls:
            next(reversed(self._arriving)).fail(too_many_calls())
