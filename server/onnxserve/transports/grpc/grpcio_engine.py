"""Mounts the method table on grpcio.

Every method is mounted as a stream of requests, so that a call's key and the limits are checked
before its message is read.
"""

import asyncio
import contextlib
import functools
import logging
import socket
from collections.abc import Sequence
from urllib.parse import unquote

import grpc

from onnxserve.config.settings import Settings
from onnxserve.control.messages import TlsFiles
from onnxserve.core.errors import StartupFailed
from onnxserve.transports.endpoints import GrpcCall, GrpcMethod, StreamMethod, UnaryMethod
from onnxserve.transports.grpc.calls import (
    MAX_CALLS_PER_CONNECTION,
    Calls,
    id_metadata,
    version_trailers,
)
from onnxserve.transports.statuses import refusal_for

_INT_MAX = 2**31 - 1
_LAST_REPLY_S = 2.0
_MAX_UNTAKEN_CALLS = 8 * MAX_CALLS_PER_CONNECTION

# grpcio logs a traceback when a caller leaves just as its reply is sent, which is nobody's fault.
logging.getLogger("grpc._cython.cygrpc").addFilter(
    lambda record: not record.getMessage().startswith("ExecuteBatchError")
)


class GrpcioServer:
    def __init__(self, methods: Sequence[GrpcMethod], settings: Settings, calls: Calls) -> None:
        self._settings = settings
        self._table = table = _MethodTable(methods, calls)
        self._server = grpc.aio.server(handlers=[table], options=_options(settings))
        self._tls: TlsFiles | None = None
        self._tls_in_use: TlsFiles | None = None

    def use_tls(self, tls: TlsFiles) -> None:
        self._tls = tls

    async def start(self, bound: socket.socket) -> None:
        """It cannot adopt the socket, and binds another beside it."""
        host, port, *_ = bound.getsockname()
        target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        bound.close()
        try:
            if tls := self._tls:
                credentials = grpc.dynamic_ssl_server_credentials(
                    _configuration(tls), self._renewed_configuration, tls.client_ca is not None
                )
                self._server.add_secure_port(target, credentials)
            else:
                self._server.add_insecure_port(target)
        except (RuntimeError, OSError):
            raise StartupFailed(f"cannot listen for gRPC on {target}") from None
        await self._server.start()

    async def drain(self) -> None:
        """By itself, grpcio would also wait out a connection that was made just as it stopped."""
        stopping = asyncio.ensure_future(self._server.stop(self._settings.drain_timeout_s + 1))
        while not stopping.done():
            had_calls = bool(self._table.open_count)
            await asyncio.wait([stopping], timeout=_LAST_REPLY_S)
            if not (had_calls or self._table.open_count):
                await self._server.stop(None)

    def _renewed_configuration(self) -> grpc.ServerCertificateConfiguration | None:
        """A thread of grpcio's calls it before each handshake."""
        if (tls := self._tls) is None or tls is self._tls_in_use:
            return None
        self._tls_in_use = tls
        return _configuration(tls)


def _configuration(tls: TlsFiles) -> grpc.ServerCertificateConfiguration:
    return grpc.ssl_server_certificate_configuration([(tls.key, tls.cert)], tls.client_ca)


def _options(settings: Settings) -> list[tuple[str, int]]:
    options = {
        "grpc.so_reuseport": 1,  # The supervisor has made sure that only our workers share it.
        "grpc.max_receive_message_length": settings.max_request_bytes,
        "grpc.max_metadata_size": settings.max_header_bytes,
        "grpc.absolute_max_metadata_size": settings.max_header_bytes,
        "grpc.max_allowed_incoming_connections": settings.max_connections,
        # By default, past 1,000 calls that wait to be taken, it cancels some without a word.
        "grpc.server.max_pending_requests": _MAX_UNTAKEN_CALLS,
        "grpc.server.max_pending_requests_hard_limit": _MAX_UNTAKEN_CALLS,
        "grpc.max_concurrent_streams": MAX_CALLS_PER_CONNECTION,
        "grpc.server_handshake_timeout_ms": settings.receive_timeout_s * 1000,
        # By default, a client that pings an idle connection more than once in hours is sent away.
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.max_ping_strikes": 0,
        "grpc.max_connection_idle_ms": settings.idle_timeout_s * 1000,
    }
    if settings.max_connection_age_s:
        options["grpc.max_connection_age_ms"] = settings.max_connection_age_s * 1000
    return [(name, min(int(value), _INT_MAX)) for name, value in options.items()]


class _MethodTable(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(self, methods: Sequence[GrpcMethod], calls: Calls) -> None:
        self._calls = calls
        self.open_count = 0  # A call counts until its reply has been written.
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
            call = self._call_of(method, context)
            try:
                if method.sends_request_id:
                    with contextlib.suppress(grpc.aio.BaseError):  # The caller has gone already.
                        ids = [(name.decode(), text.decode()) for name, text in id_metadata(call)]
                        await context.send_initial_metadata(ids)
                reply = await self._calls.unary(method, call, context.read)
                context.set_trailing_metadata(version_trailers(call))
                return reply
            except Exception as error:
                _fail(context, error, call)
                return b""
            finally:
                if call.permit.held_bytes:  # The reply is sent after this returns.
                    context.add_done_callback(lambda _: call.permit.release())

        return grpc.stream_unary_rpc_method_handler(handle)

    def _stream(self, method: StreamMethod) -> grpc.RpcMethodHandler:
        async def handle(_: object, context: grpc.aio.ServicerContext) -> None:
            call = self._call_of(method, context)
            try:
                await self._calls.stream(method, call, context.read, context.write)
            except grpc.aio.BaseError:
                pass  # A write fails when the caller has gone.
            except Exception as error:
                _fail(context, error, call)

        return grpc.stream_stream_rpc_method_handler(handle)

    def _call_of(self, method: GrpcMethod, context: grpc.aio.ServicerContext) -> GrpcCall:
        headers = {
            name.encode(): value if isinstance(value, bytes) else value.encode(errors="replace")
            for name, value in context.invocation_metadata()
        }
        peer = functools.partial(_peer_address, context)
        self.open_count += 1
        context.add_done_callback(self._count_end)
        return self._calls.new_call(method, headers, context.time_remaining(), peer)

    def _count_end(self, _: object) -> None:
        self.open_count -= 1


def _peer_address(context: grpc.aio.ServicerContext) -> str:
    """grpcio writes it as `ipv4:127.0.0.1:5000` or `ipv6:%5B::1%5D:5000`."""
    return unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")


def _fail(context: grpc.aio.ServicerContext, error: Exception, call: GrpcCall) -> None:
    refusal = refusal_for(error, call.request_id)
    context.set_code(grpc.StatusCode[refusal.grpc_code])
    context.set_trailing_metadata(refusal.grpc_trailers() + version_trailers(call))
    context.set_details(refusal.message)
