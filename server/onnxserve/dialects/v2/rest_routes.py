"""The routes under `/v2`, apart from the server's health probes."""

from collections.abc import Sequence

import orjson

from onnxserve.core.endpoints import HttpFallback, HttpReply, HttpRequest, HttpRoute
from onnxserve.core.errors import InvalidInput, Unavailable, quoted
from onnxserve.core.offload import run_sized
from onnxserve.dialects.shared.error_body import error_body
from onnxserve.dialects.shared.model_paths import model_of, model_paths
from onnxserve.dialects.v2 import descriptions, openapi, rest_format
from onnxserve.dialects.v2.inferring import infer
from onnxserve.dialects.v2.request import NO_SHARED_MEMORY
from onnxserve.service import Service

_SHARED_MEMORY_PREFIXES = ("/v2/systemsharedmemory", "/v2/cudasharedmemory")


def rest_routes(service: Service) -> list[HttpRoute]:
    async def infer_route(request: HttpRequest) -> HttpReply:
        body, length_header = request.body, request.headers.get(rest_format.JSON_LENGTH_HEADER)
        with service.inference(*model_of(request)) as inference:
            json_bytes = rest_format.json_length(length_header, body)
            if length_header is not None and not json_bytes:
                wire = rest_format.read_raw_request(body, inference.info)
            else:
                content_type = request.headers.get(b"content-type", b"")
                wire = await run_sized(
                    json_bytes,
                    rest_format.read_request,
                    body,
                    json_bytes,
                    content_type,
                    service.max_request_values,
                )
            return await infer(inference, wire, len(body), rest_format.write_reply)

    async def server_metadata(_: HttpRequest) -> HttpReply:
        return HttpReply(orjson.dumps(descriptions.server_metadata()))

    async def metadata(request: HttpRequest) -> HttpReply:
        return HttpReply(orjson.dumps(descriptions.model_metadata(service, *model_of(request))))

    async def config(request: HttpRequest) -> HttpReply:
        return HttpReply(orjson.dumps(descriptions.model_config(service, *model_of(request))))

    async def statistics(request: HttpRequest) -> HttpReply:
        found = await descriptions.model_statistics(service, *model_of(request))
        return HttpReply(orjson.dumps(found))

    async def ready(request: HttpRequest) -> HttpReply:
        name = service.model_info(*model_of(request)).name
        if service.is_stopping:
            raise Unavailable("the server is shutting down")
        return HttpReply(orjson.dumps({"name": name, "ready": True}))

    described = [
        (["/v2", "/v2/"], server_metadata, openapi.SERVER_METADATA),
        # Ahead of the model's own metadata, as in Triton: it hides a model named `stats`.
        (["/v2/models/stats", *model_paths("/v2", "/stats")], statistics, openapi.STATISTICS),
        (model_paths("/v2"), metadata, openapi.MODEL_METADATA),
        (model_paths("/v2", "/ready"), ready, openapi.MODEL_READY),
        (model_paths("/v2", "/config"), config, openapi.MODEL_CONFIG),
    ]
    return [
        HttpRoute(
            "POST",
            path,
            infer_route,
            error_body,
            openapi.INFER,
            is_inference=True,
            compresses_reply=True,
        )
        for path in model_paths("/v2", "/infer")
    ] + [
        HttpRoute("GET", path, handler, error_body, operation)
        for paths, handler, operation in described
        for path in paths
    ]


def v2_fallback() -> HttpFallback:
    def refusal(request: HttpRequest, allowed: Sequence[str]) -> tuple[int, str]:
        if request.path.startswith(_SHARED_MEMORY_PREFIXES):
            raise InvalidInput(NO_SHARED_MEMORY)
        if allowed:
            return 405, f"Method Not Allowed: {quoted(request.path)} takes {', '.join(allowed)}"
        return 404, f"Not Found: no route is {quoted(request.path)}"

    return HttpFallback("/v2", refusal, error_body)
