"""Each dialect's JSON for a refusal, from its HTTP status and its message."""

import json

import orjson

_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error"}
_OPENAI_CODES = {401: "invalid_api_key", 404: "model_not_found"}


def plain_error_body(_status: int, message: str) -> bytes:
    """TensorFlow Serving's, which the Open Inference Protocol has too."""
    return orjson.dumps({"error": message})


def tensorproto_error_body(status: int, message: str) -> bytes:
    """Character for character as ONNX Runtime Server wrote it."""
    body = json.dumps({"error_code": status, "error_message": message}, ensure_ascii=False)
    return f"{body}\n".encode()


def openai_error_body(status: int, message: str) -> bytes:
    kind = "server_error" if status >= 500 else _OPENAI_TYPES.get(status, "invalid_request_error")
    error = {"message": message, "type": kind, "param": None, "code": _OPENAI_CODES.get(status)}
    return orjson.dumps({"error": error})


def cohere_error_body(_status: int, message: str) -> bytes:
    return orjson.dumps({"message": message})


def tei_error_body(status: int, message: str) -> bytes:
    kind = "Overloaded" if status == 503 else "Backend" if status >= 500 else "Validation"
    return orjson.dumps({"error": message, "error_type": kind})
