"""The routes that hosting services call: SageMaker's, and any two that the operator names."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnxserve.codecs.error_bodies import plain_error_body
from onnxserve.codecs.plain_json.csv_replies import CSV_TYPE
from onnxserve.codecs.v2.rest_format import JSON_LENGTH_HEADER, RestCodec
from onnxserve.config.settings import Settings
from onnxserve.core.errors import Unavailable
from onnxserve.core.tensors import Stack
from onnxserve.flow.codec import Codec, Decoded
from onnxserve.flow.request import Reply, Request
from onnxserve.models.info import ModelInfo
from onnxserve.routes.openapi import v1 as openapi
from onnxserve.routes.service import Service
from onnxserve.transports.endpoints import Access, HttpRequest, HttpRoute
from onnxserve.transports.media_types import media_type

# These services drop headers that they do not know, so V2's JSON length travels in the media type.
_V2_BINARY_TYPE = re.compile(
    rb"(application/vnd\.(?:sagemaker|vertex-ai)-triton\.binary\+json)\s*;\s*json-header-size=(\d+)",
    re.I,
)
_LIST_OF_TENSORS = re.compile(rb'"inputs"\s*:\s*\[\s*\{')


class _InvocationsCodec(Codec):
    """Hands a request over to V2's codec, or to that of `:predict`."""

    dialect = "plain_json"

    def __init__(self, predicting: Codec) -> None:
        super().__init__(predicting.max_values)
        self._predicting, self.inline_bytes = predicting, predicting.inline_bytes
        self._v2, self._typed_v2 = RestCodec(self.max_values), _TypedCodec(self.max_values)

    def work_bytes(self, request: Request) -> int:
        is_csv = media_type(request.headers.get(b"content-type", b"")) == CSV_TYPE
        return self._predicting.work_bytes(request) if is_csv else len(request.body)

    def parse(self, request: Request, is_hasty: bool = False) -> None:
        if typed := _V2_BINARY_TYPE.match(
            content_type := request.headers.get(b"content-type", b"")
        ):
            request.headers = {**request.headers, JSON_LENGTH_HEADER: typed[2]}
            request.codec = self._typed_v2
        elif JSON_LENGTH_HEADER in request.headers or (
            _LIST_OF_TENSORS.search(request.body)
            and b'"datatype"' in request.body
            and media_type(content_type) != CSV_TYPE
        ):
            request.codec = self._v2
        else:
            request.codec = self._predicting
        request.codec.parse(request, is_hasty)


class _TypedCodec(RestCodec):
    """A reply with binary data has its request's media type, with its own JSON length."""

    def decode(self, request: Request, info: ModelInfo) -> Decoded:
        decoded = super().decode(request, info)
        write = decoded.encode

        def encode(requests: Sequence[Request], outputs: Mapping[str, Stack]) -> list[Reply]:
            replies = write(requests, outputs)
            for each, reply in zip(requests, replies, strict=True):
                if json_bytes := dict(reply.headers).get(JSON_LENGTH_HEADER):
                    sent_type = media_type(each.headers[b"content-type"])
                    reply.content_type = b"%b;json-header-size=%b" % (sent_type, json_bytes)
            return replies

        return replace(decoded, encode=encode)


def hosting_routes(service: Service, settings: Settings, predicting: Codec) -> list[HttpRoute]:
    """They lead to the model for requests that name none."""
    codec = _InvocationsCodec(predicting)

    async def ping(_: HttpRequest) -> Reply:
        if not service.is_ready:
            raise Unavailable("the server is not ready")
        return Reply(b'{"ready":true}')

    return [
        *(
            HttpRoute("POST", path, codec, plain_error_body, openapi.PREDICT)
            for path in dict.fromkeys(["/invocations", settings.predict_route or "/invocations"])
        ),
        *(
            HttpRoute("GET", path, ping, plain_error_body, openapi.READY, Access.OPEN)
            for path in dict.fromkeys(["/ping", settings.health_route or "/ping"])
        ),
        # SageMaker's manual asks for both methods.
        HttpRoute("POST", "/ping", ping, plain_error_body, openapi.READY, Access.OPEN),
    ]
