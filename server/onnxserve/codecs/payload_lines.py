"""A line of the payload log.

Every line has the same members, and each is a plain value of one type, with any JSON as text.
DuckDB and pandas settle on types from the first lines, and could not follow callers' own.
"""

import base64
import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from urllib.parse import quote

import orjson

from onnxserve.codecs.plain_json.writing import value_json
from onnxserve.core import sequences
from onnxserve.core.errors import TooLarge
from onnxserve.core.names import REQUEST_ID_HEADER
from onnxserve.core.tensors import Value
from onnxserve.flow.payloads import Payload
from onnxserve.flow.request import Reply
from onnxserve.telemetry.clock import epoch_offset_ns

# Those without which a request would mean something else. No other is ever logged.
_KEPT_HEADERS = (
    *(b"content-type", b"accept", b"inference-header-content-length"),
    *(b"x-model-name", b"x-model-version"),
    *(sequences.ID_HEADER, sequences.START_HEADER, sequences.END_HEADER, sequences.NUMBER_HEADER),
)
_MAX_ID_BYTES = 300
_MAX_ERROR_CHARACTERS = 2000
# A shorter one turns up by chance, and hiding it would spoil lines that never held it.
_MIN_KEY_BYTES = 6
_NEVER_ESCAPED = re.compile(rb"[\w.~-]+")
# What Go, Gson and .NET escape although JSON does not ask for it. A key in base64 has + and =.
_JSON_ESCAPES = ((b"<>&", rb"\u%04x"), (b"<>&'=", rb"\u%04x"), (b"<>&'+`", rb"\u%04X"))
_CUT_QUOTE = re.compile(r"['\"]\.\.\.")
# Each is written by one call, which holds the interpreter's lock. Base64 joins at multiples of 3.
_PIECE_BYTES = 3 * 2**16
_NO_REPLY = Reply(b"", content_type=None)


class _Masker:
    """Hides the caller's key, wherever else it has put that. No length changes."""

    def __init__(self, headers: Mapping[bytes, bytes]) -> None:
        key = headers.get(b"authorization", b"").strip().rpartition(b" ")[2]
        self._spellings = _spellings(key) if len(key) >= _MIN_KEY_BYTES and key.isascii() else []
        self.has_masked = False

    def __call__(self, data: bytes) -> bytes:
        for key in self._spellings:
            if key in data:
                self.has_masked = True
                data = data.replace(key, b"*" * len(key))
        return data

    def text(self, text: str) -> str:
        return self(text.encode(errors="backslashreplace")).decode()

    def message(self, text: str) -> str:
        """What a message quotes may be cut short, in the middle of the key."""
        text = self.text(text)[:_MAX_ERROR_CHARACTERS]
        for end in (cut.start() for cut in _CUT_QUOTE.finditer(text)):
            for key in map(bytes.decode, self._spellings):
                start = text.find(key[:_MIN_KEY_BYTES], max(end - len(key), 0), end)
                while start >= 0 and not key.startswith(text[start:end]):
                    start = text.find(key[:_MIN_KEY_BYTES], start + 1, end)
                if start >= 0:
                    self.has_masked = True
                    text = text[:start] + "*" * (end - start) + text[end:]
        return text


def _spellings(key: bytes) -> list[bytes]:
    """As it is, and as common libraries escape it in a URL or in JSON. The longest comes first."""
    if _NEVER_ESCAPED.fullmatch(key):
        return [key]
    in_json = orjson.dumps(key.decode())[1:-1]
    found = {key, in_json, in_json.replace(b"/", rb"\/")}
    found |= {quote(key, safe).encode() for safe in ("", "/", "/:@")}
    for characters, form in _JSON_ESCAPES:
        escaped = in_json
        for character in characters:
            escaped = escaped.replace(bytes([character]), form % character)
        found.add(escaped)
    return sorted(found, key=len, reverse=True)


def payload_line(payload: Payload) -> bytes:
    origin, headers, reply = payload.origin, payload.headers, payload.reply or _NO_REPLY
    masked, is_http = _Masker(headers), origin.transport == "http"
    duration_ns = payload.ended_ns - payload.received_ns
    began = datetime.fromtimestamp((payload.received_ns + epoch_offset_ns()) / 1e9, UTC)
    # A query that was refused may hold anything, and people put secrets there.
    query = f"?{origin.query.decode('latin-1')}" if origin.query and payload.reply else ""
    kept = [(name, headers[name]) for name in _KEPT_HEADERS if name in headers]
    sent = [(b"content-type", reply.content_type or b""), *reply.headers] if is_http else []
    request_encoding, request_text = _body(masked(payload.body), is_http)
    reply_encoding, reply_text = _body(masked(reply.body), is_http)
    members = {
        "time": began.strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        "request_id": origin.request_id,
        "x_request_id": _id(masked(headers.get(REQUEST_ID_HEADER, b""))),
        "client_request_id": _id(masked(headers.get(b"x-ms-client-request-id", b""))),
        "model": payload.model,
        "version": payload.version,
        "sequence_id": masked.text(payload.sequence_id),
        "dialect": payload.dialect,
        "outcome": payload.outcome,
        "error": masked.message(payload.error),
        "duration_ms": duration_ns // 1000 / 1000,
        "inputs": _values(payload.inputs, masked),
        "outputs": _values(payload.outputs, masked),
        "transport": origin.transport,
        "path": masked.text(origin.path + query),
        "request_headers": _headers(kept, masked),
        "request_encoding": request_encoding,
        "request": request_text,
        "reply_headers": _headers(sent, masked),
        "reply_encoding": reply_encoding,
        "reply": reply_text,
        "key_masked": masked.has_masked,
    }
    return orjson.dumps(members, option=orjson.OPT_APPEND_NEWLINE)


def _id(value: bytes) -> str:
    return value[:_MAX_ID_BYTES].decode("latin-1")


def _headers(fields: Iterable[tuple[bytes, bytes]], masked: _Masker) -> str:
    texts = {name.decode(): masked(value).decode("latin-1") for name, value in fields if value}
    return orjson.dumps(texts).decode()


def _values(values: Mapping[str, Value] | None, masked: _Masker) -> str:
    """As plain JSON's column form has them. It is `null` where they were not kept."""

    def encoded_file(content: bytes) -> dict[str, str]:
        return {"b64": base64.b64encode(masked(content)).decode()}

    with contextlib.suppress(TooLarge, json.JSONDecodeError):
        written = values and {name: value_json(value) for name, value in values.items()}
        if (hidden := masked(text := orjson.dumps(written, encoded_file))) != text:
            # A key of digits may be part of a number, and one bad value fails a whole query.
            json.loads(hidden)
        return hidden.decode()
    return "null"


def _body(body: bytes, may_be_text: bool) -> tuple[str, orjson.Fragment]:
    """The name of its encoding, and the JSON string from which its very bytes come back."""
    starts = range(0, len(body), _PIECE_BYTES)
    if may_be_text and 0 not in body:
        with contextlib.suppress(UnicodeDecodeError):
            text = body.decode()
            pieces = [orjson.dumps(text[at : at + _PIECE_BYTES])[1:-1] for at in starts]
            return "utf-8", orjson.Fragment(b"".join([b'"', *pieces, b'"']))
    pieces = [base64.b64encode(body[at : at + _PIECE_BYTES]) for at in starts]
    return "base64", orjson.Fragment(b"".join([b'"', *pieces, b'"']))
