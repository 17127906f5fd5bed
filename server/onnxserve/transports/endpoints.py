"""What routes hand to transports. No handler sees a server library's objects."""

import enum
import itertools
import secrets
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from onnxserve.flow.codec import Codec, ErrorBody
from onnxserve.flow.permit import Permit
from onnxserve.flow.request import Origin, Reply
from onnxserve.telemetry.observer import Watch


class Access(enum.IntEnum):
    OPEN = enum.auto()  # Health probes: no key, and no refusal for overload either.
    KEY = enum.auto()
    ADMIN = enum.auto()


class HttpRequest(Protocol):
    method: str
    path: str
    body: bytes
    model_name: str  # The path's `{name}`, and `{version}` or `{label}`; empty where it has none.
    model_version: str
    mount_path: str  # Where another program has put these routes, if one has.

    @property
    def headers(self) -> Mapping[bytes, bytes]: ...

    def upload(self) -> AsyncIterator[bytes]:
        """In place of `body`, where the route is an upload."""


@dataclass(frozen=True, slots=True)
class HttpRoute:
    """In `path`, `{name}`, `{version}` and `{label}` stand for those of a model."""

    method: str
    path: str
    # A codec makes it an inference route, whose requests take the way of the flow.
    handler: Callable[[HttpRequest], Awaitable[Reply]] | Codec
    error_body: ErrorBody
    openapi: Mapping[str, Any] = field(default_factory=dict)  # The route's Operation object.
    access: Access = Access.KEY
    is_upload: bool = False  # Its body is streamed, under a size limit of its own.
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
    headers: Mapping[bytes, bytes]  # Its metadata.
    timeout_s: float | None  # What the caller's deadline leaves.
    request_id: str
    permit: Permit  # For a unary call's request and reply.
    watch: Watch | None
    path: str
    served_version: int | None = None  # Of a unary inference call that has reached a model.
    # Waking a stream's tasks costs more than a small message does, so either side may offer one to
    # the other directly. What is declined goes through the handler's iterators.
    offer_request: Callable[[bytes], bool] | None = None  # The handler's, for while it awaits one.
    offer_reply: Callable[[bytes], bool] | None = None  # The engine's.

    def origin(self) -> Origin:
        return Origin("grpc", self.path, self.request_id)


@dataclass(frozen=True, slots=True)
class UnaryMethod:
    """Handlers take and give serialised messages, so that a malformed one is theirs to report."""

    path: str
    handler: Callable[[GrpcCall, bytes], Awaitable[bytes]] | Codec  # As for an HTTP route.
    access: Access = Access.KEY
    sends_request_id: bool = False  # In initial metadata, which costs a round through grpcio.

    @property
    def is_inference(self) -> bool:
        return isinstance(self.handler, Codec)


@dataclass(frozen=True, slots=True)
class StreamMethod:
    """Any streaming method: on the wire, a single request is a stream of one."""

    path: str
    handler: Callable[[GrpcCall, AsyncIterator[bytes]], AsyncGenerator[bytes, None]]
    access: Access = Access.KEY
    is_inference: bool = False


GrpcMethod: TypeAlias = UnaryMethod | StreamMethod

_ID_FORMAT = str(uuid.uuid4())[:24] + "%012x"
# A UUID that is random for each process, and counts up. It need not be secret.
new_request_id = map(_ID_FORMAT.__mod__, itertools.count(secrets.randbits(47))).__next__
