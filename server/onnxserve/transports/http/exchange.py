"""Takes one request through a route: body, handler, error mapping, reply headers."""

from collections.abc import Mapping

from starlette.types import Receive, Scope, Send

from onnxserve.core.endpoints import HttpReply, HttpRequest, HttpRoute, new_request_id
from onnxserve.transports.http.body import CallerGone, read_body
from onnxserve.transports.statuses import refusal_for


class Exchange:
    def __init__(self, max_request_bytes: int) -> None:
        self._max_request_bytes = max_request_bytes

    async def __call__(
        self,
        route: HttpRoute,
        parameters: Mapping[str, str],
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        request_id = new_request_id()
        headers = dict(scope["headers"])
        request = HttpRequest(
            scope["method"],
            scope["path"],
            parameters,
            scope["query_string"],
            headers,
            b"",
            route.error_body,
        )
        try:
            request.body = await read_body(receive, headers, self._max_request_bytes)
            reply = await route.handler(request)
        except CallerGone:
            return
        except Exception as error:
            status, _, message = refusal_for(error, request_id)
            reply = HttpReply(request.error_body(status, message), status=status)

        reply_headers = [(b"content-length", b"%d" % len(reply.body)), *reply.headers]
        if reply.status == 503:
            reply_headers.append((b"retry-after", b"1"))
        if reply.content_type:
            reply_headers.append((b"content-type", reply.content_type))
        if route.sends_request_id:
            reply_headers.append((b"x-ms-request-id", request_id.encode()))
            if client_request_id := headers.get(b"x-ms-client-request-id"):
                reply_headers.append((b"x-ms-client-request-id", client_request_id))
        await send(
            {"type": "http.response.start", "status": reply.status, "headers": reply_headers}
        )
        await send({"type": "http.response.body", "body": reply.body})
