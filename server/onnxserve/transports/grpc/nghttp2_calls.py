"""gRPC calls on the streams of our own HTTP/2 connections."""

import asyncio
import time
from collections.abc import Callable

from onnxserve.core.errors import DeadlineExceeded, InvalidInput, outcome_of
from onnxserve.core.names import VERSION_HEADER
from onnxserve.flow.offload import is_vast, joined
from onnxserve.flow.permit import FREE_BYTES
from onnxserve.flow.request import Origin, Reply, Request
from onnxserve.transports.compression import decompressed
from onnxserve.transports.endpoints import Access, GrpcCall, GrpcMethod, StreamMethod, UnaryMethod
from onnxserve.transports.grpc.calls import Calls, end_watch, id_metadata, no_request, too_slow
from onnxserve.transports.grpc.framing import PREFIX, Messages, status_trailers
from onnxserve.transports.grpc.http2 import STREAM_WINDOW_BYTES, Connection, Fields
from onnxserve.transports.statuses import refusal_for

_HEADERS = (
    (b":status", b"200"),
    (b"content-type", b"application/grpc"),
    (b"grpc-accept-encoding", b"identity,deflate,gzip"),
)
_OK = (b"grpc-status", b"0")
_NEVER = float("inf")


def refuse_at_once(connection: Connection, stream_id: int, trailers: Fields) -> None:
    """With no headers of its own, which is the only kind of failure that clients may retry."""
    connection.send(stream_id, (*_HEADERS, *trailers), (), ())


def first_headers(method: GrpcMethod, call: GrpcCall) -> Fields:
    if isinstance(method, UnaryMethod) and method.sends_request_id:
        return *_HEADERS, *id_metadata(call)
    return _HEADERS


def _framed(message: bytes) -> tuple[bytes, ...]:
    prefix = PREFIX.pack(0, len(message))
    return (prefix + message,) if len(message) <= FREE_BYTES else (prefix, message)


def _version_trailers(call: GrpcCall) -> Fields:
    return () if call.served_version is None else ((VERSION_HEADER, b"%d" % call.served_version),)


def end_in_failure(
    connection: Connection, stream_id: int, headers: Fields | None, call: GrpcCall, error: Exception
) -> None:
    """`headers` are the first ones, unless they have been sent."""
    refusal = refusal_for(error, call.request_id)
    trailers = status_trailers(refusal.grpc_code, refusal.message)
    trailers += [(name.encode(), value.encode()) for name, value in refusal.grpc_trailers()]
    trailers += _version_trailers(call)
    if headers is _HEADERS:
        refuse_at_once(connection, stream_id, trailers)
    else:
        connection.send(stream_id, headers, (), trailers)


class InferenceCall(Request):
    """A unary call that goes straight into the flow, with no task of its own."""

    def __init__(
        self,
        calls: Calls,
        arriving: dict["InferenceCall", float],
        connection: Connection,
        stream_id: int,
        method: GrpcMethod,
        call: GrpcCall,
    ) -> None:
        """It is in `arriving`, with the time at which it began, until its request has come."""
        self.permit, self.headers = call.permit, call.headers
        self.watch, self.timeout_s = call.watch, call.timeout_s
        self._calls, self._call, self._method = calls, call, method
        self._connection, self._stream_id = connection, stream_id
        self._messages: Messages | None = None
        self._arriving = arriving
        arriving[self] = time.monotonic()

    def on_data(self, data: bytes, is_last: bool) -> None:
        self._connection.consume(self._stream_id, len(data))
        if self not in self._arriving:
            if data:
                raise _extra_message()
            return
        size_bytes, max_bytes = len(data) - PREFIX.size, self._calls.max_request_bytes
        is_small = self._messages is None and 0 <= size_bytes <= min(FREE_BYTES, max_bytes)
        if is_small and PREFIX.unpack_from(data) == (0, size_bytes):
            self._submit(data[PREFIX.size :], self._arriving.pop(self))
        elif (pieces := self._gathered(data, is_last)) is not None:
            began = self._arriving.pop(self)
            if is_vast(self.permit.held_bytes):
                self._joining = asyncio.ensure_future(self._submit_joined(pieces, began))
            else:
                self._submit(b"".join(pieces), began)

    def on_close(self) -> None:
        self._arriving.pop(self, None)
        self.abandon()
        self._end("cancelled")

    def check_time(self, now: float) -> None:
        """Once the request has come, the flow keeps its time."""
        waited_s = now - self._arriving.get(self, now)
        if waited_s > self._calls.receive_timeout_s:
            self.fail(too_slow())
        elif waited_s > (_NEVER if self.timeout_s is None else max(self.timeout_s, 0)):
            self.fail(_deadline_passed())

    def fail(self, error: Exception) -> None:
        if self._arriving.pop(self, None) is not None:
            self._calls.count_refusal(error)
        if not self.is_over:
            self.abandon()
            self.refuse(error)

    def answer(self, reply: Reply) -> None:
        self._end("success")
        headers = first_headers(self._method, self._call)
        trailers = _OK, (VERSION_HEADER, b"%d" % (self.served_version or 0))
        self._connection.send(self._stream_id, headers, _framed(reply.body), trailers)

    def refuse(self, error: Exception) -> None:
        self._end(outcome_of(error))
        self._call.served_version = self.served_version
        headers = first_headers(self._method, self._call)
        end_in_failure(self._connection, self._stream_id, headers, self._call, error)

    def origin(self) -> Origin:
        return self._call.origin()

    def _submit(self, body: bytes, began: float) -> None:
        self.body = body
        if self.timeout_s is not None:
            self.timeout_s -= time.monotonic() - began
        self._calls.flow.submit(self)

    async def _submit_joined(self, pieces: list[bytes | memoryview], began: float) -> None:
        body = await joined(pieces)
        if not self.is_over:
            self._submit(body, began)

    def _gathered(self, data: bytes, is_last: bool) -> list[bytes | memoryview] | None:
        messages = self._messages = self._messages or Messages(self._calls.max_request_bytes)
        had_length = messages.length is not None
        messages.add(data)
        self.permit.receive(messages.size_bytes)
        if taken := messages.take():
            if messages.size_bytes:
                raise _extra_message()
            if taken[1]:
                raise _no_encoding()
            return taken[0]
        if is_last:
            messages.require_end()
            raise no_request()
        if messages.length and messages.length > STREAM_WINDOW_BYTES and not had_length:
            self.permit.require_room(messages.length)
            self._connection.widen(self._stream_id, messages.length)
        return None

    def _end(self, outcome: str) -> None:
        if self.permit.held_bytes:
            self.permit.release()  # The connection holds a reply until it has left.
        if self.watch:
            self.watch.end(outcome)
            self.watch = None


class TaskCall:
    """Any other call. Its handler runs in a task, as on every engine."""

    def __init__(
        self,
        calls: Calls,
        connection: Connection,
        stream_id: int,
        method: GrpcMethod,
        call: GrpcCall,
    ) -> None:
        self._calls, self._call = calls, call
        self._connection, self._stream_id = connection, stream_id
        self._headers: Fields | None = first_headers(method, call)  # None once they are sent.
        self._messages = Messages(calls.max_request_bytes)
        self._unconsumed_bytes = 0
        self._takes_one = isinstance(method, UnaryMethod) or method.access is Access.OPEN
        self._has_all_data = self._has_all_messages = self._is_over = False
        self._arrival: asyncio.Future[None] | None = None
        self._deadline = _NEVER if call.timeout_s is None else time.monotonic() + call.timeout_s
        self._receive_by = self._send_by = _NEVER
        self._task: asyncio.Task[None] | None = asyncio.ensure_future(self._serve(method))
        call.offer_reply = self._write_at_once

    def on_data(self, data: bytes, is_last: bool) -> None:
        if self._call.offer_request and self._arrival and not self._arrival.done():
            data = self._offer_messages(self._call.offer_request, data)
            if not (data or is_last):
                return
        self._messages.add(data)
        self._unconsumed_bytes += len(data)
        self._has_all_data = is_last
        if data and self._has_all_messages:
            raise _extra_message()
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def on_close(self) -> None:
        self._is_over = True
        self._call.offer_request = self._call.offer_reply = None
        if self._task:
            self._task.cancel()
            self._task = None  # A cancelled task keeps its frames, which refer to this object.
        self._consume()
        self._call.permit.release()
        end_watch(self._call, "cancelled")  # The task may not have begun.

    def check_time(self, now: float) -> None:
        if now > self._send_by:
            self._connection.reset(self._stream_id)
        elif now > self._deadline:
            self.fail(_deadline_passed())
        elif now > self._receive_by:
            self.fail(too_slow())

    def fail(self, error: Exception) -> None:
        if not self._is_over:
            end_watch(self._call, outcome_of(error))
            end_in_failure(self._connection, self._stream_id, self._headers, self._call, error)
            self.on_close()

    async def _serve(self, method: GrpcMethod) -> None:
        try:
            if isinstance(method, StreamMethod):
                await self._calls.stream(method, self._call, self._read, self._write)
                pieces: tuple[bytes, ...] = ()
            else:
                pieces = _framed(await self._calls.unary(method, self._call, self._read))
        except Exception as error:
            self.fail(error)
        else:
            trailers = _OK, *_version_trailers(self._call)
            self._connection.send(self._stream_id, self._headers, pieces, trailers)
            self.on_close()

    def _offer_messages(self, offer: Callable[[bytes], bool], data: bytes) -> bytes:
        """Those at its start that are small, whole and uncompressed. Returns the rest."""
        if self._messages.size_bytes or self._messages.length is not None:
            return data
        taken_bytes, max_bytes = 0, min(FREE_BYTES, self._calls.max_request_bytes)
        while (start := taken_bytes + PREFIX.size) <= len(data):
            flag, length = PREFIX.unpack_from(data, taken_bytes)
            end = start + length
            if flag or length > max_bytes or end > len(data) or not offer(data[start:end]):
                break
            taken_bytes = end
        self._connection.consume(self._stream_id, taken_bytes)
        return data[taken_bytes:]

    async def _read(self) -> bytes | None:
        """The caller is held back for as long as this is not called."""
        messages, permit = self._messages, self._call.permit
        while (taken := messages.take()) is None:
            self._consume()
            if self._has_all_data:
                messages.require_end()
                return None
            if messages.size_bytes or messages.length:
                permit.receive(messages.size_bytes)
                due = time.monotonic() + self._calls.receive_timeout_s
                self._receive_by = min(self._receive_by, due)
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
        self._receive_by, self._has_all_messages = _NEVER, self._takes_one
        if self._takes_one and messages.size_bytes:
            raise _extra_message()
        message, is_compressed = await joined(taken[0]), taken[1]
        if is_compressed:
            encoding = self._call.headers.get(b"grpc-encoding", b"identity")
            if encoding == b"identity":
                raise _no_encoding()
            message = await decompressed(message, encoding, self._calls.max_request_bytes)
        if permit.held_bytes:
            permit.release()  # Whoever takes the message holds it.
        return message

    def _write_at_once(self, message: bytes) -> bool:
        if not self._connection.has_room(self._stream_id):
            return False
        self._connection.send(self._stream_id, self._headers, _framed(message), None)
        self._headers = None
        return True

    async def _write(self, message: bytes) -> None:
        self._connection.send(self._stream_id, self._headers, _framed(message), None)
        self._headers = None
        if room := self._connection.room_to_send(self._stream_id):
            self._send_by = time.monotonic() + self._calls.idle_timeout_s
            await room
            self._send_by = _NEVER

    def _consume(self) -> None:
        self._connection.consume(self._stream_id, self._unconsumed_bytes)
        self._unconsumed_bytes = 0


def _deadline_passed() -> DeadlineExceeded:
    return DeadlineExceeded("the call's deadline has passed")


def _no_encoding() -> InvalidInput:
    return InvalidInput("a message is marked as compressed, but the call names no grpc-encoding")


def _extra_message() -> InvalidInput:
    return InvalidInput("this method takes one message, and the call has more")
