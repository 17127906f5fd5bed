"""The routes under `/v2`, apart from the server's health probes."""

from collections.abc import Sequence

import orjson

from onnxserve.codecs.error_bodies import plain_error_body
from onnxserve.codecs.v2.request import NO_SHARED_MEMORY
from onnxserve.codecs.v2.rest_format import RestCodec
from onnxserve.core.errors import InvalidInput, Unavailable, quoted
from onnxserve.flow.request import Reply
from onnxserve.routes import v2_descriptions as descriptions
from onnxserve.routes.model_paths import model_of, model_paths
from onnxserve.routes.openapi import v2 as openapi
from onnxserve.routes.service import Service
from onnxserve.transports.endpoints import HttpFallback, HttpRequest, HttpRoute

_SHARED_MEMORY_PREFIXES = ("/v2/systemsharedmemory", "/v2/cudasharedmemory")


def rest_routes(service: Service) -> list[HttpRoute]:
    codec = RestCodec(service.max_request_values)

    async def server_metadata(_: HttpRequest) -> Reply:
        return Reply(orjson.dumps(descriptions.server_metadata()))

    async def metadata(request: HttpRequest) -> Reply:
        return Reply(orjson.dumps(await descriptions.model_metadata(service, *model_of(request))))

    async def config(request: HttpRequest) -> Reply:
        return Reply(orjson.dumps(await descriptions.model_config(service, *model_of(request))))

    async def statistics(request: HttpRequest) -> Reply:
        found = await descriptions.model_statistics(service, *model_of(request))
        return Reply(orjson.dumps(found))

    async def ready(request: HttpRequest) -> Reply:
        name = service.require_ready(*model_of(request))
        if service.is_stopping:
            raise Unavailable("the server is shutting down")
        return Reply(orjson.dumps({"name": name, "ready": True}))

    described = [
        (["/v2", "/v2/"], server_metadata, openapi.SERVER_METADATA),
        # Ahead of the model's own metadata, as in Triton: it hides a model named `stats`.
        (["/v2/models/stats", *model_paths("/v2", "/stats")], statistics, openapi.STATISTICS),
        (model_paths("/v2"), metadata, openapi.MODEL_METADATA),
        (model_paths("/v2", "/ready"), ready, openapi.MODEL_READY),
        (model_paths("/v2", "/config"), config, openapi.MODEL_CONFIG),
    ]
    return [
        HttpRoute("POST", path, codec, plain_error_body, openapi.INFER, compresses_reply=True)
        for path in model_paths("/v2", "/infer")
    ] + [
        HttpRoute("GET", path, handler, plain_error_body, operation)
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

    return HttpFallback("/v2", refusal, plain_error_body)
