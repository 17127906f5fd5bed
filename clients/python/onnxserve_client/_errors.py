"""One class for each way that a call can fail, whichever transport carried it."""

import time
from email.utils import parsedate_to_datetime

REQUEST_ID = "x-ms-request-id"


class CallError(Exception):
    """A call failed. `request_id` finds it in the server's log, and is None if no reply came."""

    def __init__(
        self, message: str, request_id: str | None = None, retry_after_s: float | None = None
    ) -> None:
        super().__init__(message)
        self.request_id = request_id
        self.retry_after_s = retry_after_s


class InvalidInput(CallError):
    """The request does not fit the model, or holds a value that the graph rejects."""


class Unauthenticated(CallError):
    """The key is missing or wrong."""


class Forbidden(CallError):
    """The key does not allow this."""


class NotFound(CallError):
    """No such model or version is served."""


class Conflict(CallError):
    """A numbered step of a sequence is not the next one."""


class TooLarge(CallError):
    """The request, its reply or its run is over one of the server's limits."""


class Unavailable(CallError):
    """The server was overloaded or loading, and the retries or the time for them ran out."""


class DeadlineExceeded(CallError):
    """The call's time ran out, here or on the server."""


class ServerError(CallError):
    """The server's fault, or a reply that is not onnxserve's."""


class ConnectionFailed(CallError):
    """No connection could be made, or it broke.

    Never retried: the request itself may be what crashed the worker.
    """


_STATUSES: tuple[tuple[int, str, type[CallError]], ...] = (
    (400, "INVALID_ARGUMENT", InvalidInput),
    (401, "UNAUTHENTICATED", Unauthenticated),
    (403, "PERMISSION_DENIED", Forbidden),
    (404, "NOT_FOUND", NotFound),
    (408, "DEADLINE_EXCEEDED", DeadlineExceeded),
    (409, "FAILED_PRECONDITION", Conflict),
    (413, "RESOURCE_EXHAUSTED", TooLarge),
    (429, "UNAVAILABLE", Unavailable),  # From a proxy that limits rates.
    (431, "RESOURCE_EXHAUSTED", TooLarge),
    (503, "UNAVAILABLE", Unavailable),
    (504, "DEADLINE_EXCEEDED", DeadlineExceeded),
)


def error_class(status: int | str) -> type[CallError]:
    """For an HTTP status, or the name of a gRPC one."""
    return next((kind for *statuses, kind in _STATUSES if status in statuses), ServerError)


def retry_after_s(header: str) -> float | None:
    if header.isdecimal():
        return float(header)
    try:
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    except ValueError:
        return None
