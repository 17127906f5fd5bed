"""One attempt over HTTP."""

import asyncio
import contextlib
import json
import ssl
from collections.abc import Iterator
from typing import Any

import httpx

from onnxserve_client._attempts import Attempts
from onnxserve_client._calls import Call
from onnxserve_client._endpoint import Endpoint
from onnxserve_client._errors import REQUEST_ID, ConnectionFailed, error_class, retry_after_s

_MAX_QUOTED_BYTES = 200
_MAX_CONNECTIONS = 64


class RestTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._http = httpx.Client(**_client_options(endpoint))

    def send(self, call: Call[Any], attempts: Attempts) -> bytes:
        pieces = []
        with (
            _typed_errors(self._endpoint, attempts),
            self._http.stream(**_request(call, attempts)) as reply,
        ):
            for piece in reply.iter_bytes():
                attempts.remaining_s()  # A reply that trickles in trips no timeout of httpx's.
                pieces.append(piece)
        return _checked(reply, b"".join(pieces))

    def close(self) -> None:
        self._http.close()


class AsyncRestTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._http = httpx.AsyncClient(**_client_options(endpoint))
        # httpx's own queue takes time with the square of its length.
        self._turns = asyncio.Semaphore(_MAX_CONNECTIONS)

    async def send(self, call: Call[Any], attempts: Attempts) -> bytes:
        with _typed_errors(self._endpoint, attempts):
            async with asyncio.timeout(attempts.remaining_s()), self._turns:
                reply = await self._http.request(**_request(call, attempts))
        return _checked(reply, reply.content)

    async def close(self) -> None:
        await self._http.aclose()


class _TimeLeft(dict[str, float]):
    """httpx's timeouts by phase. It asks as each begins, so all of them share the one deadline."""

    def __init__(self, attempts: Attempts) -> None:
        self._attempts = attempts

    def get(self, *_: object) -> Any:
        return self._attempts.remaining_s()


def _client_options(endpoint: Endpoint) -> dict[str, Any]:
    # Compressing tensors costs the server more time than it saves.
    headers = endpoint.headers | {"accept-encoding": "identity"}
    options: dict[str, Any] = {"base_url": endpoint.url, "headers": headers}
    if tls := endpoint.tls:
        options["verify"] = context = ssl.create_default_context(cafile=tls.ca)
        if tls.cert:
            context.load_cert_chain(tls.cert, tls.key)
    return options


def _request(call: Call[Any], attempts: Attempts) -> dict[str, Any]:
    request = {"method": "GET", "url": call.path, "extensions": {"timeout": _TimeLeft(attempts)}}
    if call.body is None:
        return request
    headers = {"content-type": call.content_type, **call.headers}
    return request | {"method": "POST", "content": call.body, "headers": headers}


@contextlib.contextmanager
def _typed_errors(endpoint: Endpoint, attempts: Attempts) -> Iterator[None]:
    try:
        yield
    except (httpx.TimeoutException, TimeoutError):
        raise attempts.expired() from None
    except (httpx.RequestError, ssl.SSLError) as error:
        raise ConnectionFailed(f"{endpoint.url}: {str(error) or type(error).__name__}") from error


def _checked(reply: httpx.Response, body: bytes) -> bytes:
    if reply.status_code == httpx.codes.OK:
        return body
    raise error_class(reply.status_code)(
        _message(reply.status_code, body),
        reply.headers.get(REQUEST_ID),
        retry_after_s(reply.headers.get("retry-after", "")),
    )


def _message(status: int, body: bytes) -> str:
    """Each family of routes has its own error body, and a proxy may send any."""
    with contextlib.suppress(ValueError):
        match json.loads(body):
            case {"error_message": str(text)} | {"error": str(text) | {"message": str(text)}}:
                return text
    return f"HTTP {status}: {body[:_MAX_QUOTED_BYTES].decode(errors='replace')}"
