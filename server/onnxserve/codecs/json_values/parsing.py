"""Parses a JSON body, and shows pieces of it in messages."""

import codecs
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import orjson

from onnxserve.codecs.json_values import pieces
from onnxserve.codecs.json_values.number_lists import (
    MIN_LIST_BYTES,
    NEGATIVE_ZERO,
    NumberList,
    Run,
    count_byte,
    read_numbers,
    split_off_lists,
    unpacked,
)
from onnxserve.codecs.json_values.pieces import CLOSERS, OPENERS, TOO_DEEP, Piece
from onnxserve.core.errors import InvalidInput, quoted, too_many_values
from onnxserve.core.tensors import MAX_SEQUENCE_LENGTH

# orjson refuses half of a surrogate pair, and the standard library lets it through.
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
COLON_ESCAPE = re.compile(rb"\\u003[aA]")
ONE_BYTE_CHARSET = re.compile(
    rb'charset="?((?:iso-?8859-|latin-?|windows-125|cp125)[0-9]{1,2})', re.I
)
_JSON_KINDS: dict[type, str] = {dict: "an object", list: "a list", str: "text"}
_MAX_SHOWN_DIGITS = 30
# A list or object takes about as much memory as this many numbers.
_CONTAINER_COST = 3
# Past this, counting an object's members is quicker than writing its numbers out again.
_BYTES_PER_MEMBER = 256
# Numbers that go straight to an array hold the GIL so much more briefly than objects do.
_NUMBERS_SPEEDUP = 8
_ROW_KEYS = ("instances", "dataframe_records")  # Their readers take objects a run at a time.
_GZIP_MAGIC = b"\x1f\x8b"
_NOT_UTF8 = "the body is not valid UTF-8; if it has another charset, declare it"

Member = TypeVar("Member")


@dataclass(frozen=True, slots=True)
class HugeNumber:
    """A finite number beyond float64. No type takes it, and its reader can say where it stood."""

    text: str


def parse_json(body: bytes, content_type: bytes, max_values: int) -> Any:
    """Also takes the bare tokens NaN and Infinity. No other number becomes infinite.

    An object that has a key twice is refused.

    A long list may come as a NumberList: see `_finished`.
    """
    if not body.startswith(b'{"') or b";" in content_type:
        body = _as_utf8(body, content_type)
    # Brackets come in pairs, so no body that parses has more values for its length than this.
    if len(body) * _CONTAINER_COST / 2 > max_values and _count_values(body) > max_values:
        raise too_many_values(max_values)
    if len(body) > MIN_LIST_BYTES:
        if (document := _parse_around_lists(body)) is not None:
            return document
        if len(body) > pieces.PIECE_BYTES:
            return _parse_large(body)
    try:
        document = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        if not _needs_standard_library(error):
            raise _malformed(error) from None
    else:
        if not NEGATIVE_ZERO.search(body) and _has_every_member(document, body):
            return document
    try:
        return _parse_slowly(body)
    except json.JSONDecodeError as error:
        raise _malformed(error) from None


def shown(item: object) -> str:
    """A parsed JSON value, briefly, as its sender would recognise it."""
    if isinstance(item, str):
        return f"the text {quoted(item)}"
    if isinstance(item, HugeNumber):
        return item.text[:_MAX_SHOWN_DIGITS]
    if isinstance(item, list | NumberList):
        return "a list"
    if isinstance(item, dict):
        return "an object"
    return json.dumps(item, default=str)[:_MAX_SHOWN_DIGITS]


def expect(item: Any, kind: type[Member], label: str) -> Member:
    if not isinstance(item, kind):
        if kind is list and type(item) is NumberList:
            return expect(unpacked(item), kind, label)
        found = "missing" if item is None else shown(item)
        raise InvalidInput(f"{label} is {found}; expected {_JSON_KINDS[kind]}")
    return item


def _needs_standard_library(error: json.JSONDecodeError) -> bool:
    is_bare_token = error.doc.startswith(("NaN", "Infinity", "-Infinity"), error.pos)
    return is_bare_token or "infinity" in error.msg


def _parse_slowly(text: bytes) -> Any:
    try:
        document = json.loads(
            text, object_pairs_hook=_object, parse_int=_exact_integer, parse_float=_finite_float
        )
        if _SURROGATE_ESCAPE.search(text):
            json.dumps(document, ensure_ascii=False, default=str).encode()
        return document
    except UnicodeError:
        raise InvalidInput("malformed JSON: a string holds half of a surrogate pair") from None
    except RecursionError:
        raise InvalidInput(TOO_DEEP) from None


def _parse_large(body: bytes) -> Any:
    """Parses it piece by piece. Each list or object that is cut is put together here."""
    # For each that is open: where it starts, and its parts or members so far.
    waiting: list[tuple[int, Any]] = []
    for piece in pieces.cut(body):
        try:
            if piece.opener == b"[":
                waiting[-1][1].append(_parse_run(piece))
            elif piece.opener == b"{":
                _add_members(waiting[-1][1], _parse_piece(piece))
            elif piece.start < 0:
                document = _parse_piece(piece)
            else:
                _parse_piece(piece)  # Nothing but white space may follow the document.
        except json.JSONDecodeError as error:
            raise _fault_for_orjson(body) or _malformed(error, piece) from None
        except (InvalidInput, UnicodeError) as error:
            raise _fault_for_orjson(body) or error from None
        if piece.after in OPENERS:
            waiting.append((piece.end, [] if piece.after == b"[" else {}))
        elif piece.after in CLOSERS:
            start, content = waiting.pop()
            item = NumberList(content) if type(content) is list else content
            if not waiting:
                document = _finished(item, "", piece.end - start)
            elif type(outer := waiting[-1][1]) is dict:
                key = next(reversed(outer))
                outer[key] = _finished(item, key, piece.end - start)
            else:
                outer.append(item if type(item) is NumberList else Run([1], [item].copy))
    return document


def _finished(item: Any, key: str, size_bytes: int) -> Any:
    """A list that may be one of texts, names or tensors becomes an ordinary one."""
    is_long = type(item) is NumberList and size_bytes >= MIN_LIST_BYTES and len(item) > 0
    if is_long and (item.is_numbers or len(item) > MAX_SEQUENCE_LENGTH or key in _ROW_KEYS):
        return item
    return item if is_long and type(item[0]) in (list, NumberList) else unpacked(item)


def _parse_run(piece: Piece) -> Run:
    text = piece.bare_list()
    run = None if b'"' in text else read_numbers(text, 0, len(text), lambda: _parse_piece(piece))
    return run or Run.of(_parse_piece(piece))


def _parse_piece(piece: Piece) -> Any:
    if lifted := piece.without_long_string():
        rest, string = lifted
        with suppress(ValueError, InvalidInput):
            parsed = _parse_piece(rest)
            for key, item in parsed.items() if type(parsed) is dict else enumerate(parsed):
                if item == pieces.STRING_MARK:
                    parsed[key] = string
                    return parsed
    text = piece.text()
    if (parsed := _parse_around_lists(text)) is not None:
        return piece.without_fillers(parsed)
    with suppress(orjson.JSONDecodeError):
        parsed = orjson.loads(text)
        if not NEGATIVE_ZERO.search(text) and _has_every_member(parsed, text):
            return piece.without_fillers(parsed)
    text.decode()  # The standard library would let encoded surrogates through.
    return piece.without_fillers(_parse_slowly(text))


def _add_members(members: dict[str, Any], more: dict[str, Any]) -> None:
    if not members.keys().isdisjoint(more):
        raise _key_twice(next(key for key in members if key in more))
    members.update(more)


def _fault_for_orjson(body: bytes) -> InvalidInput | None:
    """In an ordinary parse, orjson has the first word."""
    try:
        for _ in _decoded(body, "utf-8"):
            pass
        for piece in pieces.cut(body):
            orjson.loads(piece.text())
    except UnicodeError:
        return InvalidInput(_NOT_UTF8)
    except orjson.JSONDecodeError as error:
        return None if _needs_standard_library(error) else _malformed(error, piece)
    return None


def _count_values(body: bytes) -> int:
    """At least as many as parsing would make: punctuation inside strings counts too."""
    containers = count_byte(body, b"[") + count_byte(body, b"{")
    return count_byte(body, b",") + count_byte(body, b":") + _CONTAINER_COST * containers


def _has_every_member(document: Any, body: bytes) -> bool:
    """orjson keeps the last of two members with one key, and so loses a colon. False in doubt."""
    colon_count = body.count(b":")
    if colon_count < 2:
        return True
    if len(body) > colon_count * _BYTES_PER_MEMBER and _count_members(document) == colon_count:
        return True
    try:
        return orjson.dumps(document).count(b":") == colon_count and not COLON_ESCAPE.search(body)
    except orjson.JSONEncodeError:  # It reads deeper nesting than it writes.
        return False


def _count_members(document: Any) -> int:
    """It may miss some, since it looks into a list only if that starts with an object."""
    count, waiting = 0, [document]
    for item in waiting:
        if type(item) is dict:
            count += len(item)
            waiting += item.values()
        elif type(item) is list and item and type(item[0]) is dict:
            waiting += item
    return count


def _object(members: list[tuple[str, Any]]) -> dict[str, Any]:
    by_key = dict(members)
    if len(by_key) < len(members):
        ((key, _),) = Counter(key for key, _ in members).most_common(1)
        raise _key_twice(key)
    return by_key


def _key_twice(key: str) -> InvalidInput:
    return InvalidInput(f"an object in the JSON has the key {quoted(key)} twice")


def _parse_around_lists(body: bytes) -> Any:
    """None where only an ordinary parse will do, as for every body that is malformed."""
    if len(body) > _NUMBERS_SPEEDUP * pieces.PIECE_BYTES:
        return None
    if not (split := split_off_lists(body)) or _SURROGATE_ESCAPE.search(split[0]):
        return None
    rest, unplaced = split[0], split[1][::-1]
    try:
        document = json.loads(
            rest.decode(),
            object_pairs_hook=_object,
            parse_int=_exact_integer,
            parse_float=_finite_float,
            parse_constant=lambda _: unplaced.pop(),
        )
    except (InvalidInput, ValueError, RecursionError):
        return None
    return None if unplaced else document


def _as_utf8(body: bytes, content_type: bytes) -> bytes:
    """The Unicode encodings show in the first bytes; a one-byte one must be declared."""
    if body.startswith(_GZIP_MAGIC):
        raise InvalidInput("the body is compressed; send it with `Content-Encoding: gzip`")
    encoding: str = json.detect_encoding(body)
    if encoding == "utf-8" and (charset := ONE_BYTE_CHARSET.search(content_type)):
        encoding = charset[1].decode()
    try:
        return body if encoding == "utf-8" else b"".join(map(str.encode, _decoded(body, encoding)))
    except (UnicodeError, LookupError):
        raise InvalidInput(f"the body is not valid {encoding}") from None


def _decoded(text: bytes | memoryview, encoding: str) -> Iterator[str]:
    return codecs.iterdecode((bytes(text[at]) for at in pieces.slices(0, len(text))), encoding)


def _malformed(error: json.JSONDecodeError, piece: Piece | None = None) -> InvalidInput:
    if "depth" in error.msg:
        return InvalidInput(TOO_DEEP)
    if "UTF-8" in error.msg:
        return InvalidInput(_NOT_UTF8)
    line, column = error.lineno, error.colno
    if piece is not None:
        place = piece.place_in_body(len(error.doc[: error.pos].encode()))
        before, line_start = memoryview(piece.body)[:place], piece.body.rfind(b"\n", 0, place) + 1
        line = count_byte(before, b"\n") + 1
        column = sum(map(len, _decoded(before[line_start:], "utf-8"))) + 1
    return InvalidInput(f"malformed JSON at line {line}, column {column}: {error.msg}")


def _exact_integer(text: str) -> int | float | HugeNumber:
    if text == "-0":
        return -0.0
    # As orjson does past 64 bits; it also keeps `int` from a very long run of digits.
    if len(text) <= 20 and -(2**63) <= (number := int(text)) < 2**64:
        return number
    return _finite_float(text)


def _finite_float(text: str) -> float | HugeNumber:
    number = float(text)
    return HugeNumber(text) if math.isinf(number) else number
