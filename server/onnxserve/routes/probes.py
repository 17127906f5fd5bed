"""Health probes and metrics over HTTP."""

import asyncio

from onnxserve.codecs.error_bodies import plain_error_body, tensorproto_error_body
from onnxserve.core.errors import Unavailable
from onnxserve.flow.request import Reply
from onnxserve.routes.openapi import v1 as openapi
from onnxserve.routes.service import Service
from onnxserve.telemetry.statistics import ServerStatistics
from onnxserve.transports.endpoints import Access, HttpRequest, HttpRoute


def probe_routes(service: Service, with_triton_names: bool) -> list[HttpRoute]:
    async def healthy(_: HttpRequest) -> Reply:
        # On ONNX Runtime Server, an answer here meant that the model had loaded.
        if not service.is_ready:
            raise Unavailable("the server is not ready")
        return Reply(b"Healthy", content_type=None)

    async def live(_: HttpRequest) -> Reply:
        return Reply(b'{"live":true}')

    async def ready(_: HttpRequest) -> Reply:
        if service.is_ready:
            return Reply(b'{"ready":true}')
        return Reply(b'{"ready":false,"error":"the server is not ready"}', status=503)

    async def metrics_route(_: HttpRequest) -> Reply:
        statistics = await service.server_statistics()
        # Writing it takes about a millisecond for each model.
        return await asyncio.to_thread(_metrics_reply, statistics, with_triton_names)

    return [
        HttpRoute("GET", "/metrics", metrics_route, plain_error_body, openapi.METRICS),
        HttpRoute(
            "GET",
            "/",
            healthy,
            tensorproto_error_body,
            openapi.HEALTHY,
            Access.OPEN,
            sends_request_id=False,
        ),
        HttpRoute("GET", "/v2/health/live", live, plain_error_body, openapi.LIVE, Access.OPEN),
        HttpRoute("GET", "/v2/health/ready", ready, plain_error_body, openapi.READY, Access.OPEN),
    ]


def _metrics_reply(statistics: ServerStatistics, with_triton_names: bool) -> Reply:
    # A server that nobody scrapes need not spend the time to import prometheus-client.
    from onnxserve.telemetry.metrics import metrics_text

    text = metrics_text(statistics, with_triton_names)
    return Reply(text, b"text/plain; version=0.0.4; charset=utf-8")
