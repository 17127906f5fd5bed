"""Mounts the method table on grpcio."""

import contextlib
from collections.abc import AsyncIterator, Sequence

import grpc

from onnxserve.core.endpoints import GrpcCall, GrpcMethod, StreamMethod, UnaryMethod, new_request_id
from onnxserve.core.errors import StartupFailed
from onnxserve.transports.statuses import refusal_for

_MAX_MESSAGE_BYTES = 2**31 - 1


class GrpcioServer:
    def __init__(self, methods: Sequence[GrpcMethod], max_request_bytes: int) -> None:
        self._server = grpc.aio.server(
            handlers=[_MethodTable(methods)],
            options=[
                ("grpc.max_receive_message_length", min(max_request_bytes, _MAX_MESSAGE_BYTES)),
                # The supervisor has made sure that only our workers share the port.
                ("grpc.so_reuseport", 1),
            ],
        )

    async def start(self, target: str) -> None:
        try:
            self._server.add_insecure_port(target)
        except RuntimeError:
            raise StartupFailed(f"cannot listen for gRPC on {target}") from None
        await self._server.start()

    async def drain(self, timeout_s: float) -> None:
        """Stops accepting, and returns when the calls in flight have ended."""
        await self._server.stop(timeout_s)


class _MethodTable(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(self, methods: Sequence[GrpcMethod]) -> None:
        self._handlers = {
            method.path: _unary(method) if isinstance(method, UnaryMethod) else _stream(method)
            for method in methods
        }

    def service(self, details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler | None:
        return self._handlers.get(details.method)


def _unary(method: UnaryMethod) -> grpc.RpcMethodHandler:
    async def handle(payload: bytes, context: grpc.aio.ServicerContext) -> bytes:
        call = GrpcCall(dict(context.invocation_metadata()), _explain)
        request_id = new_request_id()
        if method.sends_request_id:
            await context.send_initial_metadata(_id_metadata(call, request_id))
        try:
            return await method.handler(call, payload)
        except Exception as error:
            _fail(context, error, request_id)
            return b""

    return grpc.unary_unary_rpc_method_handler(handle)


def _stream(method: StreamMethod) -> grpc.RpcMethodHandler:
    async def handle(payloads: AsyncIterator[bytes], context: grpc.aio.ServicerContext) -> None:
        call = GrpcCall(dict(context.invocation_metadata()), _explain)
        async with contextlib.aclosing(method.handler(call, payloads)) as replies:
            while True:
                try:
                    reply = await anext(replies)
                except StopAsyncIteration:
                    return
                except Exception as error:
                    _fail(context, error, new_request_id())
                    return
                # Outside the `try`: a write fails when the caller has gone, which is no fault.
                await context.write(reply)

    return grpc.stream_stream_rpc_method_handler(handle)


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
