"""Parses a JSON body, and shows pieces of it in messages."""

import codecs
import json
import math
import re
from typing import Any

import orjson

from onnxserve.core.errors import InvalidInput, quoted

# orjson reads `-0` as the integer 0, but C++ and Go write negative zero that way.
_NEGATIVE_ZERO = re.compile(rb"-0[\s,\]}]")
_MAX_SHOWN_DIGITS = 30


def parse_json(body: bytes) -> Any:
    """Also takes the bare tokens NaN and Infinity. No other number becomes infinite."""
    body = body.removeprefix(codecs.BOM_UTF8)
    try:
        document = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        if not error.doc.startswith(("NaN", "Infinity", "-Infinity"), error.pos):
            raise _malformed(error) from None
    else:
        if not _NEGATIVE_ZERO.search(body):
            return document
    try:
        return json.loads(body, parse_int=_exact_integer, parse_float=_finite_float)
    except json.JSONDecodeError as error:
        raise _malformed(error) from None
    except RecursionError:
        raise InvalidInput("the JSON is nested too deeply") from None


def shown(item: object) -> str:
    """A parsed JSON value, briefly, as its sender would recognise it."""
    if isinstance(item, str):
        return f"the text {quoted(item)}"
    if isinstance(item, list):
        return "a list"
    if isinstance(item, dict):
        return "an object"
    return json.dumps(item, default=str)[:_MAX_SHOWN_DIGITS]


def _malformed(error: json.JSONDecodeError) -> InvalidInput:
    return InvalidInput(f"malformed JSON at line {error.lineno}, column {error.colno}: {error.msg}")


def _exact_integer(text: str) -> int | float:
    if text == "-0":
        return -0.0
    # As orjson does past 64 bits; it also keeps `int` from a very long run of digits.
    return int(text) if len(text) <= 20 else _finite_float(text)


def _finite_float(text: str) -> float:
    number = float(text)
    if math.isinf(number):
        raise InvalidInput(f"the number {quoted(text)} is too large for any type")
    return number
