"""A refusal, the same whichever transport brought it."""

import contextlib

import grpc
import pytest

_HTTP_STATUS_OF = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.PERMISSION_DENIED: 403,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 413,
    grpc.StatusCode.INTERNAL: 500,
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.DEADLINE_EXCEEDED: 504,
}


class Refused(Exception):
    def __init__(self, status, message):
        super().__init__(status, message)
        self.status = status
        self.message = message


def checked(reply):
    """The HTTP reply itself, or what its `{"error": ...}` body says, raised."""
    if reply.status_code != 200:
        assert reply.headers["content-type"] == "application/json"
        # Before it knows the dialect, a shared route answers as ONNX Runtime Server did.
        is_shared = reply.url.path.endswith(":predict") and "error" not in reply.json()
        raise Refused(reply.status_code, reply.json()["error_message" if is_shared else "error"])
    return reply


@contextlib.contextmanager
def grpc_refusals():
    try:
        yield
    except grpc.RpcError as error:
        raise Refused(_HTTP_STATUS_OF.get(error.code(), error.code()), error.details()) from None


@contextlib.contextmanager
def refused(status, *fragments):
    """Expects a refusal with this HTTP status, or its gRPC twin, that says all the fragments."""
    with pytest.raises(Refused) as caught, grpc_refusals():
        yield caught
    # An error inside a stream has a message but no status.
    assert caught.value.status in (status, None), caught.value.message
    for fragment in fragments:
        assert fragment in caught.value.message


def assert_not_our_fault(send):
    try:
        with grpc_refusals():
            send()
    except Refused as refusal:
        assert refusal.status in (400, 404), refusal.message
