"""Takes one request through a route: body, handler, error mapping, reply headers."""

from onnxserve.core.endpoints import HttpReply, HttpRequest, HttpRoute, new_request_id
from onnxserve.transports.http.body import IncomingBody
from onnxserve.transports.statuses import refusal_for


class Exchange:
    def __init__(self, max_request_bytes: int) -> None:
        self._max_request_bytes = max_request_bytes

    async def run(self, route: HttpRoute, request: HttpRequest, body: IncomingBody) -> HttpReply:
        request_id = new_request_id()
        try:
            request.body = await body.read(self._max_request_bytes, "--max-request-bytes")
            reply = await route.handler(request)
        except Exception as error:
            status, _, message = refusal_for(error, request_id)
            error_body = request.error_body or route.error_body
            reply = HttpReply(error_body(status, message), status=status)
        if reply.status == 503:
            reply.headers.append((b"retry-after", b"1"))
        if route.sends_request_id:
            reply.headers.append((b"x-ms-request-id", request_id.encode()))
            # The parser lets no line break or other control character into a header's value.
            if client_request_id := request.headers.get(b"x-ms-client-request-id"):
                reply.headers.append((b"x-ms-client-request-id", client_request_id))
        return reply
