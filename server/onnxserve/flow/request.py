"""An inference request, as the flow sees it whichever transport brought it, and its reply."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from onnxserve.core.sequences import SequenceFields, SequenceStep
from onnxserve.flow.permit import Permit
from onnxserve.telemetry.observer import Watch

if TYPE_CHECKING:
    from onnxserve.flow.codec import Codec
    from onnxserve.models.model import Model

JSON_TYPE = b"application/json"


@dataclass(slots=True)
class Reply:
    """gRPC sends only its body."""

    body: bytes
    content_type: bytes | None = JSON_TYPE
    status: int = 200
    headers: Sequence[tuple[bytes, bytes]] = ()


class Origin(NamedTuple):
    """Where a request was sent, which its body and headers do not say."""

    transport: str  # `http` or `grpc`.
    path: str  # As it is written in a request.
    request_id: str
    query: bytes = b""  # Only where the route reads it.


class Request:
    """A transport's own class adds `answer` and `refuse`. The flow calls one of them, once."""

    permit: Permit
    headers: Mapping[bytes, bytes]  # Or gRPC's metadata. Names are in lower case.
    codec: "Codec"
    body = query = b""
    model_name = model_version = ""  # Empty leaves the choice to the server.
    timeout_s: float | None = None  # What the transport's own deadline leaves.
    watch: Watch | None = None
    served_version: int | None = None  # For the transport, once the request has reached a model.

    # The rest is the flow's and the codec's.
    route_codec: "Codec"  # With which it starts again, since parsing may hand it over to another.
    received_ns: int
    drawn_version = ""  # Where the model's traffic is split.
    pinned_version = ""  # Only a shadow's copy of a request has one.
    id: str  # The caller's own, where its dialect has one.
    parameters: Mapping[str, Any] | None = None  # Likewise. Of a group, only the first has them.
    message: Any = None  # What the codec has parsed, until it is decoded.
    values: Any  # What the codec has split off, until it is stacked.
    sequence_fields: SequenceFields | None = None  # Where its body names a sequence.
    sequence_step: SequenceStep | None = None
    sequence_line: object = None  # The key of the line that it is in, until it has ended.
    sequence_holder: "Model | None" = None  # Once it `is_located`, if any build knows of it.
    is_over = has_paused = is_located = is_peeked = False
    on_abandon: Callable[["Request"], object] | None = None

    def __init__(self, permit: Permit, headers: Mapping[bytes, bytes]) -> None:
        self.permit, self.headers = permit, headers

    def answer(self, reply: Reply) -> None:
        raise NotImplementedError

    def refuse(self, error: Exception) -> None:
        raise NotImplementedError

    def origin(self) -> Origin | None:
        """None for one that the server has made itself, which the payload log leaves out."""
        return None

    def abandon(self) -> None:
        """The transport calls this when the caller has gone."""
        on_abandon, self.on_abandon = self.on_abandon, None
        if on_abandon and not self.is_over:
            on_abandon(self)
        self.is_over = True
