"""The `:predict` routes and `/score`: which dialect and format a body is in, and its reply's."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from onnxserve.codecs.error_bodies import tensorproto_error_body
from onnxserve.codecs.json_values.groups import read_json
from onnxserve.codecs.plain_json.codec import PlainCodec
from onnxserve.codecs.plain_json.csv_replies import CSV_TYPE
from onnxserve.codecs.plain_json.tables.codecs import CsvCodec, FrameCodec, has_frame
from onnxserve.codecs.plain_json.tables.csv_rows import says_header
from onnxserve.codecs.stray_keys import KnownKeys, spelt
from onnxserve.codecs.tensorproto import json_reading
from onnxserve.codecs.tensorproto.codec import BinaryCodec, JsonCodec
from onnxserve.core.errors import InvalidInput, printable, quoted
from onnxserve.core.tensors import INLINE_BYTES
from onnxserve.flow.codec import Codec
from onnxserve.flow.request import JSON_TYPE, Request
from onnxserve.routes.model_paths import model_paths
from onnxserve.routes.openapi import v1 as openapi
from onnxserve.routes.service import Service
from onnxserve.transports.endpoints import HttpFallback, HttpRequest, HttpRoute
from onnxserve.transports.media_types import media_type, preferred_type

_BINARY_TYPES = (
    b"application/octet-stream",
    b"application/x-protobuf",
    b"application/vnd.google.protobuf",
)
_BINARY_FIRST, _JSON_FIRST = (*_BINARY_TYPES, JSON_TYPE), (JSON_TYPE, *_BINARY_TYPES)
# `curl -d` sends the second unless told otherwise, and `fetch` the third.
_JSON_TYPES = (JSON_TYPE, b"application/x-www-form-urlencoded", b"text/plain")
_UNKNOWN_CONTENT_TYPE = "Missing or unknown 'Content-Type' header field in the request"
_JSON_START = re.compile(rb"(?:\xef\xbb\xbf|\xff\xfe)?[ \t\r\n\0]{0,100}[{\[]")
_CSV_START = re.compile(rb"[^{\[\0\r\n,]{1,200},")
# Whether a reply to rows is in CSV, and whether that has a header.
_ROW_REPLIES = _JSON_REPLY, _, _ = (False, False), (True, False), (True, True)
_MAX_SHOWN_PATH_CHARACTERS = 200
_FORM_KEYS = {"instances", "inputs", "output_filter"}
_TENSOR_KEYS = frozenset(json_reading.TYPE_AND_DATA_KEYS)
# For the routes whose path names no model.
_MODEL_KEYS = KnownKeys(
    (*json_reading.REQUEST_KEYS, "instances"),
    spelt("model_name", "model", "model_spec") | spelt("model_version", "version"),
)


def predict_routes(codec: "PredictCodec") -> list[HttpRoute]:
    verbs = (":predict", ":classify", ":regress")
    paths = [path for verb in verbs for path in model_paths("/v1", verb)]
    return [
        HttpRoute("POST", path, codec, tensorproto_error_body, openapi.PREDICT)
        for path in (*paths, "/score")
    ]


def unknown_route_fallback() -> HttpFallback:
    """In ONNX Runtime Server's words. As there, a POST that no route takes is always a 404."""

    def refusal(request: HttpRequest, allowed: Sequence[str]) -> tuple[int, str]:
        is_known = bool(allowed) and request.method != "POST"
        status, reason = (405, "Method Not Allowed") if is_known else (404, "Not Found")
        path = printable(request.path[:_MAX_SHOWN_PATH_CHARACTERS])
        return status, f"{reason}. For HTTP method: {request.method} and request path: {path}"

    return HttpFallback("", refusal, tensorproto_error_body)


class PredictCodec(Codec):
    """It only parses, and hands the request over to the codec that it turns out to need."""

    dialect = "plain_json"
    inline_bytes = 0  # CSV may have a row in every two bytes.

    def __init__(self, service: Service) -> None:
        super().__init__(max_values := service.max_request_values)
        self._service = service
        self._plain, self._frames, self._csv = (
            {reply: kind(max_values, *reply) for reply in _ROW_REPLIES}
            for kind in (PlainCodec, FrameCodec, CsvCodec)
        )
        self._usual = self._plain[_JSON_REPLY]
        self._binary = {each: BinaryCodec(max_values, each) for each in _BINARY_FIRST}
        self._json = {each: JsonCodec(max_values, each) for each in _JSON_FIRST}

    def work_bytes(self, request: Request) -> int:
        content_type = media_type(request.headers.get(b"content-type", b""))
        if content_type == CSV_TYPE:
            return self._csv[_JSON_REPLY].work_bytes(request)
        is_binary = content_type in _BINARY_TYPES
        return self._binary[JSON_TYPE].work_bytes(request) if is_binary else len(request.body)

    def parse(self, request: Request, is_hasty: bool = False) -> None:
        header, accept = request.headers.get(b"content-type", b""), request.headers.get(b"accept")
        content_type = media_type(header)
        if content_type in _BINARY_TYPES:
            request.codec = self._binary[_reply_type(accept, _BINARY_FIRST)]
            request.codec.parse(request)
            message, _ = request.message
            _agree_on_model(request, message.model_name, message.model_version)
            return
        if content_type == CSV_TYPE:
            request.codec = self._usual  # For the form of an error.
            request.codec = self._csv[_row_reply(accept)]
            request.codec.parse(request)
            return
        try:
            request.message = document = read_json(request, is_hasty, self.max_values)
        except InvalidInput as error:
            if content_type not in _JSON_TYPES and not _JSON_START.match(request.body):
                raise InvalidInput(_UNKNOWN_CONTENT_TYPE) from None
            if _CSV_START.match(request.body):
                raise InvalidInput(f"{error}; for CSV, send `Content-Type: text/csv`") from None
            raise
        is_tensorproto = _is_tensorproto(document, is_hasty)
        request.codec = self._json[JSON_TYPE] if is_tensorproto else self._usual
        if type(document) is dict and not document.keys() <= _FORM_KEYS:
            if not request.model_name:
                _MODEL_KEYS.strays(document, "the request")
            _agree_on_model(request, *json_reading.read_model_choice(document))
            if not is_tensorproto and has_frame(document):
                request.codec = self._frames[_row_reply(accept)]
                return
        if is_tensorproto or self._is_inputless_tensorproto(request):
            request.codec = self._json[_reply_type(accept, _JSON_FIRST)]
            if content_type not in _JSON_TYPES:
                raise InvalidInput(_UNKNOWN_CONTENT_TYPE)
        elif (reply := _row_reply(accept)) is not _JSON_REPLY:
            request.codec = self._plain[reply]

    def _is_inputless_tensorproto(self, request: Request) -> bool:
        """protobuf leaves an empty `inputs` out, which is a whole request if none are needed."""
        document, model = request.message, (request.model_name, request.model_version)
        return (
            type(document) is dict
            and not ("instances" in document or "inputs" in document)
            and len(request.body) <= INLINE_BYTES  # Or this is a thread, which may not ask.
            and document.keys() <= json_reading.REQUEST_KEYS.keys()
            and not self._service.model_info(*model).signature.required_inputs
        )


def _agree_on_model(request: Request, name: str, version: str) -> None:
    """The body may say what the path leaves open, but not contradict it."""
    path_name, path_version = request.model_name, request.model_version
    if (name and path_name and name != path_name) or (
        version and path_version and version != path_version
    ):
        what, sent = ("model", name) if name and name != path_name else ("version", version)
        raise InvalidInput(f"the body names the {what} {quoted(sent)}, and the path another")
    request.model_name, request.model_version = path_name or name, path_version or version


def _is_tensorproto(document: Any, is_hasty: bool) -> bool:
    """Whether every input is a TensorProto; without `inputs`, whether `values` holds Values."""
    if type(document) is not dict:
        return False
    if inputs := document.get("inputs"):
        for tensor in inputs.values() if type(inputs) is dict else [None]:
            if type(tensor) is not dict or _TENSOR_KEYS.isdisjoint(tensor):
                return False
            if is_hasty:  # Splitting finds out about the others.
                break
        return True
    values = document.get("values")
    return (
        type(values) is dict
        and "instances" not in document
        and set(map(type, values.values())) == {dict}
    )


@functools.lru_cache(maxsize=64)
def _row_reply(accept: bytes | None) -> tuple[bool, bool]:
    if _reply_type(accept, (JSON_TYPE, CSV_TYPE)) == JSON_TYPE:
        return _JSON_REPLY
    return True, bool(says_header(accept or b""))


@functools.lru_cache(maxsize=64)
def _reply_type(accept: bytes | None, offered: tuple[bytes, ...]) -> bytes:
    chosen = preferred_type(accept := accept or b"", offered)
    if chosen is None:
        raise InvalidInput(
            f"Unknown 'Accept' header field in the request: {quoted(accept.decode('latin-1'))}; "
            f"the reply can be {b', '.join(offered).decode()}"
        )
    return chosen
