"""The `:predict` routes and `/score`: which format a body is in, and which one its reply takes."""

import functools
from collections.abc import Sequence

from onnxserve.core.endpoints import JSON_TYPE, HttpFallback, HttpReply, HttpRequest, HttpRoute
from onnxserve.core.errors import InvalidInput, printable, quoted
from onnxserve.core.offload import run_sized
from onnxserve.dialects.shared.json_text import parse_json
from onnxserve.dialects.shared.media_types import media_type, preferred_type
from onnxserve.dialects.shared.model_paths import model_paths
from onnxserve.dialects.tensorproto import binary_format, json_reading, json_writing
from onnxserve.dialects.tensorproto.predicting import predict
from onnxserve.dialects.tensorproto.request import WireRequest
from onnxserve.service import Service

_BINARY_TYPES = (
    b"application/octet-stream",
    b"application/x-protobuf",
    b"application/vnd.google.protobuf",
)
# `curl -d` sends the second unless told otherwise, and `fetch` the third.
_JSON_TYPES = (JSON_TYPE, b"application/x-www-form-urlencoded", b"text/plain")
_UNKNOWN_CONTENT_TYPE = "Missing or unknown 'Content-Type' header field in the request"
_MAX_SHOWN_PATH_CHARACTERS = 200


def predict_routes(service: Service) -> list[HttpRoute]:
    handler = functools.partial(_predict, service)
    verbs = (":predict", ":classify", ":regress")
    paths = [path for verb in verbs for path in model_paths("/v1", verb)]
    return [
        HttpRoute("POST", path, handler, json_writing.error_body, is_inference=True)
        for path in (*paths, "/score")
    ]


def unknown_route_fallback() -> HttpFallback:
    """ONNX Runtime Server answered 404 to a POST that it did not know, and 405 to all else."""

    def refusal(request: HttpRequest, _: Sequence[str]) -> tuple[int, str]:
        status, reason = (
            (404, "Not Found") if request.method == "POST" else (405, "Method Not Allowed")
        )
        path = printable(request.path[:_MAX_SHOWN_PATH_CHARACTERS])
        return status, f"{reason}. For HTTP method: {request.method} and request path: {path}"

    return HttpFallback("", refusal, json_writing.error_body)


async def _predict(service: Service, request: HttpRequest) -> HttpReply:
    content_type = media_type(request.headers.get(b"content-type", b""))
    size_bytes = len(request.body)
    if content_type in _BINARY_TYPES:
        wire = await run_sized(size_bytes, binary_format.read_request, request.body)
        return await _answer_tensorproto(service, request, wire, (*_BINARY_TYPES, JSON_TYPE))
    if content_type not in _JSON_TYPES:
        raise InvalidInput(_UNKNOWN_CONTENT_TYPE)
    document = await run_sized(size_bytes, parse_json, request.body)
    wire = await run_sized(size_bytes, json_reading.read_request, document)
    del document
    return await _answer_tensorproto(service, request, wire, (JSON_TYPE, *_BINARY_TYPES))


async def _answer_tensorproto(
    service: Service, request: HttpRequest, wire: WireRequest, offered: tuple[bytes, ...]
) -> HttpReply:
    reply_type = _reply_type(request.headers.get(b"accept", b""), offered)
    write_reply = json_writing.write_reply if reply_type == JSON_TYPE else binary_format.write_reply
    name = request.path_parameters.get("name", wire.model_name)
    version = request.path_parameters.get("version", wire.model_version)
    with service.inference(name, version) as inference:
        return HttpReply(await predict(inference, wire, len(request.body), write_reply), reply_type)


@functools.lru_cache(maxsize=64)
def _reply_type(accept: bytes, offered: tuple[bytes, ...]) -> bytes:
    chosen = preferred_type(accept, offered)
    if chosen is None:
        raise InvalidInput(
            f"Unknown 'Accept' header field in the request: {quoted(accept.decode('latin-1'))}; "
            f"the reply can be {b', '.join(offered).decode()}"
        )
    return chosen
