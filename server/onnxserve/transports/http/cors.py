"""Lets pages from the listed origins call the server. With none listed, it is not in the path."""

from collections.abc import Iterable

from onnxserve.core.endpoints import HttpReply, HttpRequest
from onnxserve.transports.http.body import IncomingBody
from onnxserve.transports.http.connection import Responder

_EXPOSED = b"x-ms-request-id, x-ms-client-request-id, inference-header-content-length, retry-after"


def with_cors(respond: Responder, origins: Iterable[str]) -> Responder:
    allowed = {origin.lower().rstrip("/").encode() for origin in origins}

    async def respond_with_cors(request: HttpRequest, body: IncomingBody) -> HttpReply:
        origin = request.headers.get(b"origin", b"")
        is_allowed = bool(origin) and (b"*" in allowed or origin.lower() in allowed)
        # A preflight carries no key, so it is answered ahead of the gate.
        if is_allowed and request.method == "OPTIONS":
            reply = HttpReply(b"", content_type=None)
            asked = request.headers.get(b"access-control-request-headers", b"")
            reply.headers += [
                (b"access-control-allow-methods", b"GET, POST, PUT"),
                (b"access-control-allow-headers", asked),
                (b"access-control-max-age", b"600"),
            ]
        else:
            reply = await respond(request, body)
        if is_allowed:
            reply.headers.append((b"access-control-allow-origin", origin))
            reply.headers.append((b"access-control-expose-headers", _EXPOSED))
        reply.headers.append((b"vary", b"origin"))
        return reply

    return respond_with_cors if allowed else respond
