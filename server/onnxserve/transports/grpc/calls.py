"""What a gRPC call goes through on any engine: its key, the limits, its handler."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import TypeVar

from onnxserve.config.settings import Settings
from onnxserve.core.errors import DeadlineExceeded, InvalidInput, Unavailable, outcome_of
from onnxserve.core.names import REQUEST_ID_HEADER
from onnxserve.flow.codec import Codec
from onnxserve.flow.flow import Flow
from onnxserve.flow.permit import Budget, Permit
from onnxserve.flow.request import Origin, Reply, Request
from onnxserve.telemetry.observer import Observer
from onnxserve.transports.access import Gate
from onnxserve.transports.endpoints import (
    Access,
    GrpcCall,
    GrpcMethod,
    StreamMethod,
    UnaryMethod,
    new_request_id,
)
from onnxserve.transports.sites import SiteCheck

# Gives the call's next message, or something that is not bytes when it has no more.
Read = Callable[[], Awaitable[object]]
Write = Callable[[bytes], Awaitable[None]]
Result = TypeVar("Result")

# Calls past it wait in their client. Our own limits should be the ones that speak.
MAX_CALLS_PER_CONNECTION = 4096

_MAX_ARRIVING_PROBES = 16
_LONGEST_SWEEP_INTERVAL_S = 1.0


class _AwaitedRequest(Request):
    call: GrpcCall
    ended: asyncio.Future[bytes | Exception]

    def origin(self) -> Origin:
        return self.call.origin()

    def answer(self, reply: Reply) -> None:
        self._end(reply.body)

    def refuse(self, error: Exception) -> None:
        self._end(error)

    def _end(self, outcome: bytes | Exception) -> None:
        if not self.ended.done():  # Its call may just have been cancelled.
            self.ended.set_result(outcome)


class Calls:
    """A call through `unary` or `stream` must have a task of its own."""

    def __init__(
        self,
        flow: Flow,
        settings: Settings,
        budget: Budget,
        gate: Gate,
        sites: SiteCheck,
        observer: Observer,
    ) -> None:
        self.flow = flow
        self._observer = observer
        self._gate = gate
        self._sites = sites
        self._budget = budget
        self.receive_timeout_s = settings.receive_timeout_s
        self.idle_timeout_s = settings.idle_timeout_s
        self.max_request_bytes = settings.max_request_bytes
        # grpcio buffers a message unseen, so only calls can be counted.
        self._max_calls = settings.max_grpc_calls
        # When each began, oldest first.
        self._arriving_calls: dict[asyncio.Task[object], float] = {}
        self._arriving_probes: dict[asyncio.Task[object], float] = {}
        self._is_sweep_due = False
        self._open_streams = self._open_health_watches = 0
        self._max_health_watches = settings.max_connections

    def new_call(
        self,
        method: GrpcMethod,
        headers: Mapping[bytes, bytes],
        timeout_s: float | None,
        peer: Callable[[], str],
    ) -> GrpcCall:
        """`timeout_s` counts from now. The engine releases the permit once the call has ended."""
        request_id, watch = new_request_id(), None
        if self._observer.is_watching:
            route = method.path[1:] if method.is_inference else ""
            watch = self._observer.watch(request_id, method.path, peer(), headers, route)
        return GrpcCall(headers, timeout_s, request_id, Permit(self._budget), watch, method.path)

    def new_permit(self) -> Permit:
        return Permit(self._budget)

    def count_refusal(self, error: Exception) -> None:
        """Of an inference request that did not reach the flow."""
        self._observer.refused[outcome_of(error)] += 1

    def unary(self, method: UnaryMethod, call: GrpcCall, read: Read) -> Awaitable[bytes]:
        return _watched(call, self._unary(method, call, read))

    def stream(
        self, method: StreamMethod, call: GrpcCall, read: Read, write: Write
    ) -> Awaitable[None]:
        return _watched(call, self._stream(method, call, read, write))

    async def _unary(self, method: UnaryMethod, call: GrpcCall, read: Read) -> bytes:
        began = time.monotonic()
        try:
            self.admit(method, call, len(self._arriving_calls))
            payload = await self._receive(read, method.access, began)
            call.permit.receive(len(payload))
        except Exception as error:
            if method.is_inference:
                self.count_refusal(error)
            raise
        if not isinstance(method.handler, Codec):
            return await method.handler(call, payload)
        request = _AwaitedRequest(call.permit, call.headers)
        request.codec, request.body, request.watch = method.handler, payload, call.watch
        request.call, request.ended = call, asyncio.get_running_loop().create_future()
        if call.timeout_s is not None:
            request.timeout_s = call.timeout_s - (time.monotonic() - began)
        del payload  # The flow lets go of it once it is decoded.
        self.flow.submit(request)
        try:
            outcome = await request.ended
        finally:
            request.abandon()
            call.served_version = request.served_version
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def _stream(self, method: StreamMethod, call: GrpcCall, read: Read, write: Write) -> None:
        async def payloads() -> AsyncIterator[bytes]:
            if method.access is Access.OPEN:  # A health watch, which has one request.
                yield await self._receive(read, method.access, time.monotonic())
                return
            while isinstance(payload := await read(), bytes):
                yield payload

        is_counted = method.access is not Access.OPEN
        self._open_streams += is_counted
        self._open_health_watches += not is_counted
        try:
            if not is_counted and self._open_health_watches > self._max_health_watches:
                raise Unavailable("the server has too many health watches (--max-connections)")
            self.admit(method, call, self._open_streams - 1)
            async with contextlib.aclosing(method.handler(call, payloads())) as replies:
                async for reply in replies:
                    await write(reply)
        finally:
            self._open_streams -= is_counted
            self._open_health_watches -= not is_counted

    def admit(self, method: GrpcMethod, call: GrpcCall, others: int) -> None:
        if method.access is Access.OPEN:
            return
        self._sites.check_grpc(call.headers)
        self._gate.check(method.access, call.headers.get(b"authorization"))
        if others >= self._max_calls:
            raise too_many_calls()

    async def _receive(self, read: Read, access: Access, began: float) -> bytes:
        task, arriving = asyncio.current_task(), self._arriving_calls
        assert task is not None
        if access is Access.OPEN:
            arriving = self._arriving_probes
            if len(arriving) >= min(self._max_calls, _MAX_ARRIVING_PROBES):
                # Probes need no key and are never refused, so the slowest one makes room.
                _drop_oldest(arriving)
        arriving[task] = began
        if not self._is_sweep_due:
            self._sweep()
        try:
            payload = await read()
        except asyncio.CancelledError:
            if task in arriving or task.uncancel():
                raise
            raise too_slow() from None
        finally:
            arriving.pop(task, None)
        if not isinstance(payload, bytes):
            raise no_request()
        return payload

    def _sweep(self) -> None:
        """One timer for all calls costs less than one for each."""
        overdue_from = time.monotonic() - self.receive_timeout_s
        for arriving in (self._arriving_calls, self._arriving_probes):
            while arriving and next(iter(arriving.values())) < overdue_from:
                _drop_oldest(arriving)
        self._is_sweep_due = bool(self._arriving_calls or self._arriving_probes)
        if self._is_sweep_due:
            interval_s = min(self.receive_timeout_s / 10, _LONGEST_SWEEP_INTERVAL_S)
            asyncio.get_running_loop().call_later(interval_s, self._sweep)


async def _watched(call: GrpcCall, work: Awaitable[Result]) -> Result:
    outcome = "success"
    try:
        return await work
    except BaseException as error:
        outcome = outcome_of(error)
        raise
    finally:
        end_watch(call, outcome)


def end_watch(call: GrpcCall, outcome: str) -> None:
    """The first outcome is the one that counts."""
    if call.watch:
        call.watch.end(outcome)
        call.watch = None


def too_many_calls() -> Unavailable:
    return Unavailable("the server has too many gRPC calls open (--max-grpc-calls)")


def too_slow() -> DeadlineExceeded:
    return DeadlineExceeded("the request was too slow to arrive (--receive-timeout)")


def no_request() -> InvalidInput:
    return InvalidInput("the call ended without a request")


def id_metadata(call: GrpcCall) -> list[tuple[bytes, bytes]]:
    metadata = [(b"x-ms-request-id", call.request_id.encode())]
    for name in (b"x-ms-client-request-id", REQUEST_ID_HEADER):
        # gRPC allows nothing but printable ASCII there.
        if (given := call.headers.get(name)) and given.isascii() and given.decode().isprintable():
            metadata.append((name, given))
    return metadata


def version_trailers(call: GrpcCall) -> list[tuple[str, str]]:
    return [] if call.served_version is None else [("x-model-version", str(call.served_version))]


def _drop_oldest(arriving: dict[asyncio.Task[object], float]) -> None:
    oldest = next(iter(arriving))
    del arriving[oldest]
    oldest.cancel()
