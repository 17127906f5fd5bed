"""The routes that take text or pictures: Hugging Face's, OpenAI's, Cohere's and TEI's."""

from onnxserve.codecs import error_bodies
from onnxserve.codecs.huggingface import tei
from onnxserve.codecs.huggingface.codec import TaskCodec
from onnxserve.codecs.openai.codec import CohereRerankCodec, EmbeddingsCodec, RerankCodec
from onnxserve.core.errors import Unavailable
from onnxserve.flow.request import Reply
from onnxserve.routes.model_paths import model_of, model_paths
from onnxserve.routes.openapi import tasks as openapi
from onnxserve.routes.service import Service
from onnxserve.transports.endpoints import Access, HttpRequest, HttpRoute


def task_routes(service: Service) -> list[HttpRoute]:
    openai, plain = error_bodies.openai_error_body, error_bodies.plain_error_body
    return [
        *(
            HttpRoute("POST", path, codec(service.max_request_values), error_body, operation)
            for paths, codec, error_body, operation in (
                (["/v1/embeddings"], EmbeddingsCodec, openai, openapi.EMBEDDINGS),
                (["/v1/rerank"], RerankCodec, openai, openapi.RERANK),
                (["/v2/rerank"], CohereRerankCodec, error_bodies.cohere_error_body, openapi.RERANK),
                (model_paths(""), TaskCodec, plain, openapi.TASK),
            )
            for path in paths
        ),
        *_tei_routes(service),
    ]


def _tei_routes(service: Service) -> list[HttpRoute]:
    """TEI serves one model, so its clients choose ours by a base URL that ends in the model's."""
    error_body = error_bodies.tei_error_body

    async def info(request: HttpRequest) -> Reply:
        return Reply(tei.info_body(await service.loaded_info(*model_of(request))))

    async def health(request: HttpRequest) -> Reply:
        if not service.is_ready:
            raise Unavailable("the server is not ready")
        if request.model_name:
            service.require_ready(*model_of(request))
        return Reply(b'{"ready":true}')

    codecs = [
        ("/embed", tei.EmbedCodec, openapi.TEI_EMBED),
        ("/rerank", tei.RerankCodec, openapi.TEI_RERANK),
        ("/predict", tei.PredictCodec, openapi.TEI_PREDICT),
        ("/tokenize", tei.TokenizeCodec, openapi.TEI_TOKENIZE),
    ]
    routes = []
    for base in ("", *model_paths("")):
        routes += [
            HttpRoute("POST", base + path, codec(service.max_request_values), error_body, operation)
            for path, codec, operation in codecs
        ]
        access = Access.KEY if base else Access.OPEN  # A model's name is not for everyone.
        routes.append(HttpRoute("GET", f"{base}/info", info, error_body, openapi.TEI_INFO))
        routes.append(
            HttpRoute("GET", f"{base}/health", health, error_body, openapi.HEALTH, access)
        )
    return routes
