"""The one table from what happened to a status, for both transports."""

import logging
from typing import NamedTuple

from onnxserve.core import errors

log = logging.getLogger(__name__)


class Refusal(NamedTuple):
    http_status: int
    grpc_code: str  # The name of a gRPC status code.
    message: str

    def grpc_trailers(self) -> list[tuple[str, str]]:
        """gRPC has one status for a refusal and for a broken connection. This tells them apart."""
        return [("retry-after", "1")] if self.http_status == 503 else []


_STATUSES: dict[type, tuple[int, str]] = {
    errors.InvalidInput: (400, "INVALID_ARGUMENT"),
    errors.Unauthenticated: (401, "UNAUTHENTICATED"),
    errors.Forbidden: (403, "PERMISSION_DENIED"),
    errors.NotFound: (404, "NOT_FOUND"),
    errors.Conflict: (409, "FAILED_PRECONDITION"),
    errors.Outdated: (412, "FAILED_PRECONDITION"),
    errors.TooLarge: (413, "RESOURCE_EXHAUSTED"),
    errors.ModelProcessEnded: (500, "INTERNAL"),
    errors.ModelFailed: (500, "INTERNAL"),
    errors.GpuFailed: (500, "INTERNAL"),
    errors.Unavailable: (503, "UNAVAILABLE"),
    errors.DeadlineExceeded: (504, "DEADLINE_EXCEEDED"),
    errors.DiskFull: (507, "RESOURCE_EXHAUSTED"),
}
# gRPC percent-encodes the message into a trailer, and clients drop trailers over 8 KB.
_MAX_MESSAGE_BYTES = 2000


def refusal_for(error: Exception, request_id: str) -> Refusal:
    """An error that is not in the table is our fault: its detail goes to the log alone.

    The error has then done its work, and lets go of its frames.
    """
    errors.without_frames(error)
    for kind in type(error).__mro__:
        if kind in _STATUSES:
            message = str(error).encode(errors="backslashreplace")[:_MAX_MESSAGE_BYTES]
            return Refusal(*_STATUSES[kind], message.decode(errors="ignore"))
    log.error("a request failed", exc_info=error, extra={"fields": {"request_id": request_id}})
    return Refusal(500, "INTERNAL", f"internal error; the log has it under request {request_id}")
