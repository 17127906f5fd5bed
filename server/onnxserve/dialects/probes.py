"""Health probes over HTTP."""

from onnxserve.core.endpoints import HttpReply, HttpRequest, HttpRoute
from onnxserve.core.errors import Unavailable
from onnxserve.dialects import openapi
from onnxserve.dialects.shared.error_body import error_body
from onnxserve.dialects.tensorproto import json_writing
from onnxserve.service import Service


def probe_routes(service: Service) -> list[HttpRoute]:
    async def healthy(_: HttpRequest) -> HttpReply:
        # On ONNX Runtime Server, an answer here meant that the model had loaded.
        if not service.is_ready:
            raise Unavailable("the server is not ready")
        return HttpReply(b"Healthy", content_type=None)

    async def live(_: HttpRequest) -> HttpReply:
        return HttpReply(b'{"live":true}')

    async def ready(_: HttpRequest) -> HttpReply:
        if service.is_ready:
            return HttpReply(b'{"ready":true}')
        return HttpReply(b'{"ready":false,"error":"the server is not ready"}', status=503)

    return [
        HttpRoute(
            "GET", "/", healthy, json_writing.error_body, openapi.HEALTHY, sends_request_id=False
        ),
        HttpRoute("GET", "/v2/health/live", live, error_body, openapi.LIVE),
        HttpRoute("GET", "/v2/health/ready", ready, error_body, openapi.READY),
    ]
