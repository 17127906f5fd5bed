"""What dialects hand to transports: routes and methods, over small request types of our own.

Neither side imports the other, and no handler sees a server library's objects.
"""

import enum
import random
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

JSON_TYPE = b"application/json"

# Writes a dialect's JSON error body from the HTTP status and the message.
ErrorBody: TypeAlias = Callable[[int, str], bytes]


class Access(enum.Enum):
    OPEN = enum.auto()  # Health probes: no key, and no refusal for overload either.
    KEY = enum.auto()
    ADMIN = enum.auto()


@dataclass(slots=True)
class HttpRequest:
    method: str
    path: str
    query: bytes
    headers: dict[bytes, bytes]  # Names are lower case; repeated ones are joined with commas.
    path_parameters: Mapping[str, str] = field(default_factory=dict)
    body: bytes = b""
    body_chunks: AsyncIterator[bytes] | None = None  # In place of `body`, for an upload.
    is_over_connection_limit: bool = False
    error_body: ErrorBody | None = None  # Replaces the route's, once the dialect is known.


@dataclass(slots=True)
class HttpReply:
    body: bytes
    content_type: bytes | None = JSON_TYPE
    status: int = 200
    headers: list[tuple[bytes, bytes]] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class HttpRoute:
    """In `path`, `{name}` stands for a model name and `{version}` for digits."""

    method: str
    path: str
    handler: Callable[[HttpRequest], Awaitable[HttpReply]]
    error_body: ErrorBody
    openapi: Mapping[str, Any] = field(default_factory=dict)  # The route's Operation object.
    access: Access = Access.KEY
    is_upload: bool = False  # Its body is streamed, under a size limit of its own.
    is_inference: bool = False  # Dispatched ahead of FastAPI.
    sends_request_id: bool = True
    compresses_reply: bool = False  # If the caller accepts it.


@dataclass(frozen=True, slots=True)
class HttpFallback:
    """Answers requests under `prefix` that match no route, given the methods that the path has."""

    prefix: str
    refusal: Callable[[HttpRequest, Sequence[str]], tuple[int, str]]
    error_body: ErrorBody


@dataclass(slots=True)
class GrpcCall:
    metadata: Mapping[str, str | bytes]
    explain: Callable[[Exception], str]  # The message for an error, for sending it in a stream.
    timeout_s: float | None = None  # What the caller's deadline leaves.


@dataclass(frozen=True, slots=True)
class UnaryMethod:
    """Handlers take and give serialised messages, so that a malformed one is theirs to report."""

    path: str
    handler: Callable[[GrpcCall, bytes], Awaitable[bytes]]
    access: Access = Access.KEY
    sends_request_id: bool = False  # In initial metadata, which costs a round through grpcio.


@dataclass(frozen=True, slots=True)
class StreamMethod:
    """Any streaming method: on the wire, a single request is a stream of one."""

    path: str
    handler: Callable[[GrpcCall, AsyncIterator[bytes]], AsyncGenerator[bytes, None]]
    access: Access = Access.KEY


GrpcMethod: TypeAlias = UnaryMethod | StreamMethod


def new_request_id() -> str:
    """A random UUID. It need not be secret, and `uuid.uuid4` costs four times as much."""
    digits = random.randbytes(16).hex()
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-a{digits[17:20]}-{digits[20:]}"
