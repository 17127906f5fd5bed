"""One attempt over gRPC."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc

from onnxserve_client._attempts import Attempts
from onnxserve_client._calls import Call
from onnxserve_client._endpoint import Endpoint
from onnxserve_client._errors import (
    REQUEST_ID,
    ConnectionFailed,
    DeadlineExceeded,
    Unavailable,
    error_class,
    retry_after_s,
)

_OPTIONS = (
    # The server's limits are the only ones; gRPC's default would refuse a reply over 4 MiB.
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    # By default a channel may go on failing for two minutes after its server is back.
    ("grpc.max_reconnect_backoff_ms", 1000),
)


class GrpcTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._channel = _open_channel(grpc, endpoint)

    def send(self, call: Call[Any], attempts: Attempts) -> bytes:
        with _typed_errors(self._endpoint, attempts):
            reply: bytes = _invoke(self._channel, self._endpoint, call, attempts)
        return reply

    def close(self) -> None:
        self._channel.close()


class AsyncGrpcTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        # A channel belongs to the loop that opens it, and none may be running yet.
        self._channel: Any = None

    async def send(self, call: Call[Any], attempts: Attempts) -> bytes:
        self._channel = self._channel or _open_channel(grpc.aio, self._endpoint)
        with _typed_errors(self._endpoint, attempts):
            reply: bytes = await _invoke(self._channel, self._endpoint, call, attempts)
        return reply

    async def close(self) -> None:
        if self._channel:
            await self._channel.close()


def _open_channel(api: Any, endpoint: Endpoint) -> Any:
    tls = endpoint.tls
    if tls is None:
        return api.insecure_channel(endpoint.host_and_port, _OPTIONS)
    pems = (Path(path).read_bytes() if path else None for path in (tls.ca, tls.key, tls.cert))
    return api.secure_channel(endpoint.host_and_port, grpc.ssl_channel_credentials(*pems), _OPTIONS)


def _invoke(channel: Any, endpoint: Endpoint, call: Call[Any], attempts: Attempts) -> Any:
    metadata = (*endpoint.headers.items(), *call.headers.items())
    method = channel.unary_unary(call.path)
    return method(call.body, timeout=attempts.remaining_s(), metadata=metadata)


@contextlib.contextmanager
def _typed_errors(endpoint: Endpoint, attempts: Attempts) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        metadata = dict([*(error.initial_metadata() or ()), *(error.trailing_metadata() or ())])
        kind, message = error_class(error.code().name), error.details() or error.code().name
        if kind is DeadlineExceeded and "deadline exceeded" in message.lower():  # gRPC's words.
            message = str(attempts.expired())
        # gRPC has one status for a refusal and for a broken connection. Only a refusal has this.
        pause_s = retry_after_s(metadata.get("retry-after", ""))
        if kind is Unavailable and pause_s is None:
            raise ConnectionFailed(f"{endpoint.url}: {message}") from error
        raise kind(message, metadata.get(REQUEST_ID), pause_s) from None
