"""Reads a request's body within the size limit."""

from starlette.types import Receive

from onnxserve.core.errors import TooLarge


class CallerGone(Exception):
    """The connection closed before the request was complete."""


async def read_body(receive: Receive, headers: dict[bytes, bytes], max_bytes: int) -> bytes:
    # The parser has checked that this is a number. Refusing now spares the upload.
    if int(headers.get(b"content-length", 0)) > max_bytes:
        raise _too_large(max_bytes)
    chunks: list[bytes] = []
    size_bytes = 0
    while True:
        message = await receive()
        if message["type"] != "http.request":
            raise CallerGone
        chunks.append(message["body"])
        size_bytes += len(chunks[-1])
        if size_bytes > max_bytes:
            raise _too_large(max_bytes)
        if not message["more_body"]:
            return b"".join(chunks)


def _too_large(max_bytes: int) -> TooLarge:
    return TooLarge(f"the request is over the limit of {max_bytes} bytes (--max-request-bytes)")
