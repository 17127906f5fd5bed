"""Mounts the method table on grpcio.

Every method is mounted as a stream of requests, so that a call's key and the limits are checked
before its message is read.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Sequence

import grpc

from onnxserve.core.byte_budget import FREE_BYTES, ByteBudget, over_budget
from onnxserve.core.endpoints import (
    Access,
    GrpcCall,
    GrpcMethod,
    StreamMethod,
    UnaryMethod,
    new_request_id,
)
from onnxserve.core.errors import DeadlineExceeded, InvalidInput, StartupFailed, Unavailable
from onnxserve.core.settings import Settings
from onnxserve.transports.access import Gate
from onnxserve.transports.statuses import refusal_for

_INT_MAX = 2**31 - 1
_MAX_ARRIVING_PROBES = 16

# grpcio logs a traceback when a caller leaves just as its reply is sent, which is nobody's fault.
logging.getLogger("grpc._cython.cygrpc").addFilter(
    lambda record: not record.getMessage().startswith("ExecuteBatchError")
)


class GrpcioServer:
    def __init__(
        self, methods: Sequence[GrpcMethod], settings: Settings, gate: Gate, budget: ByteBudget
    ) -> None:
        self._settings = settings
        table = _MethodTable(methods, settings, gate, budget)
        self._server = grpc.aio.server(handlers=[table], options=_options(settings))

    async def start(self, target: str) -> None:
        settings = self._settings
        try:
            if settings.tls_cert and settings.tls_key:
                pair = (settings.tls_key.read_bytes(), settings.tls_cert.read_bytes())
                client_ca = settings.tls_client_ca and settings.tls_client_ca.read_bytes()
                credentials = grpc.ssl_server_credentials([pair], client_ca, bool(client_ca))
                self._server.add_secure_port(target, credentials)
            else:
                self._server.add_insecure_port(target)
        except (RuntimeError, OSError):
            raise StartupFailed(f"cannot listen for gRPC on {target}") from None
        await self._server.start()

    async def drain(self, timeout_s: float) -> None:
        """Stops accepting, and returns when the calls in flight have ended."""
        await self._server.stop(timeout_s)


def _options(settings: Settings) -> list[tuple[str, int]]:
    options = {
        "grpc.so_reuseport": 1,  # The supervisor has made sure that only our workers share it.
        "grpc.max_receive_message_length": settings.max_request_bytes,
        "grpc.max_metadata_size": settings.max_header_bytes,
        "grpc.absolute_max_metadata_size": settings.max_header_bytes,
        "grpc.max_allowed_incoming_connections": settings.max_connections,
        "grpc.server_handshake_timeout_ms": settings.receive_timeout_s * 1000,
        "grpc.max_connection_idle_ms": settings.idle_timeout_s * 1000,
    }
    if settings.max_connection_age_s:
        options["grpc.max_connection_age_ms"] = settings.max_connection_age_s * 1000
    return [(name, min(int(value), _INT_MAX)) for name, value in options.items()]


class _MethodTable(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(
        self, methods: Sequence[GrpcMethod], settings: Settings, gate: Gate, budget: ByteBudget
    ) -> None:
        self._gate = gate
        self._budget = budget
        self._receive_timeout_s = settings.receive_timeout_s
        # grpcio buffers a whole message before we see any of it, so only calls can be counted.
        self._max_calls = settings.max_grpc_calls
        self._arriving_calls: dict[asyncio.Timeout, None] = {}  # Oldest first.
        self._arriving_probes: dict[asyncio.Timeout, None] = {}
        self._open_streams = 0
        self._handlers = {
            method.path: self._unary(method)
            if isinstance(method, UnaryMethod)
            else self._stream(method)
            for method in methods
        }

    def service(self, details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler | None:
        return self._handlers.get(details.method)

    def _unary(self, method: UnaryMethod) -> grpc.RpcMethodHandler:
        async def handle(_: object, context: grpc.aio.ServicerContext) -> bytes:
            call, request_id, held_bytes = _call_of(context), new_request_id(), 0
            if method.sends_request_id:
                with contextlib.suppress(grpc.aio.BaseError):  # The caller has gone already.
                    await context.send_initial_metadata(_id_metadata(call, request_id))
            try:
                self._admit(method, call, len(self._arriving_calls))
                payload = await self._receive(context, method.access)
                held_bytes = self._hold(payload)
                call.timeout_s = context.time_remaining()
                return await method.handler(call, payload)
            except Exception as error:
                _fail(context, error, request_id)
                return b""
            finally:
                self._budget.give_back(held_bytes)

        return grpc.stream_unary_rpc_method_handler(handle)

    def _stream(self, method: StreamMethod) -> grpc.RpcMethodHandler:
        async def handle(payloads: AsyncIterator[bytes], context: grpc.aio.ServicerContext) -> None:
            call, is_counted = _call_of(context), method.access is not Access.OPEN
            self._open_streams += is_counted
            try:
                self._admit(method, call, self._open_streams - 1)
                if method.access is Access.OPEN:  # A health watch, which has one request.
                    payloads = _just(await self._receive(context, method.access))
                async with contextlib.aclosing(method.handler(call, payloads)) as replies:
                    async for reply in replies:
                        await context.write(reply)
            except grpc.aio.BaseError:
                pass  # A write fails when the caller has gone.
            except Exception as error:
                _fail(context, error, new_request_id())
            finally:
                self._open_streams -= is_counted

        return grpc.stream_stream_rpc_method_handler(handle)

    def _admit(self, method: GrpcMethod, call: GrpcCall, others: int) -> None:
        authorization = call.metadata.get("authorization")
        self._gate.check(
            method.access, authorization.encode() if isinstance(authorization, str) else None
        )
        if others >= self._max_calls and method.access is not Access.OPEN:
            raise Unavailable("the server has too many gRPC calls open (--max-grpc-calls)")

    async def _receive(self, context: grpc.aio.ServicerContext, access: Access) -> bytes:
        arriving = self._arriving_probes if access is Access.OPEN else self._arriving_calls
        if access is Access.OPEN and len(arriving) >= min(self._max_calls, _MAX_ARRIVING_PROBES):
            # Probes need no key and are never refused, so the slowest one makes room.
            slowest = next(iter(arriving))
            del arriving[slowest]
            if not slowest.expired():
                slowest.reschedule(0)
        time_limit = asyncio.timeout(self._receive_timeout_s)
        try:
            async with time_limit:
                arriving[time_limit] = None
                payload = await context.read()
        except TimeoutError:
            raise DeadlineExceeded(
                "the request was too slow to arrive (--receive-timeout)"
            ) from None
        finally:
            arriving.pop(time_limit, None)
        if not isinstance(payload, bytes):
            raise InvalidInput("the call ended without a request")
        return payload

    def _hold(self, payload: bytes) -> int:
        if len(payload) <= FREE_BYTES:
            return 0
        if not self._budget.take(len(payload)):
            raise over_budget()
        return len(payload)


async def _just(payload: bytes) -> AsyncIterator[bytes]:
    yield payload


def _call_of(context: grpc.aio.ServicerContext) -> GrpcCall:
    return GrpcCall(dict(context.invocation_metadata()), _explain)


def _id_metadata(call: GrpcCall, request_id: str) -> list[tuple[str, str]]:
    metadata = [("x-ms-request-id", request_id)]
    client_id = call.metadata.get("x-ms-client-request-id")
    # grpcio fails the call if asked to send anything but printable ASCII.
    if isinstance(client_id, str) and client_id.isascii() and client_id.isprintable():
        metadata.append(("x-ms-client-request-id", client_id))
    return metadata


def _explain(error: Exception) -> str:
    return refusal_for(error, new_request_id()).message


def _fail(context: grpc.aio.ServicerContext, error: Exception, request_id: str) -> None:
    refusal = refusal_for(error, request_id)
    context.set_code(grpc.StatusCode[refusal.grpc_code])
    context.set_details(refusal.message)
