"""Writes arrays as strict JSON whose numbers read back to the same bits."""

import base64
import io
import math
from collections.abc import Iterator
from itertools import chain, takewhile
from typing import Any

import numpy as np
import orjson

from onnxserve.codecs.json_values import small_floats
from onnxserve.codecs.json_values.elements import DOUBLE_ROUNDED_DECIMAL, DOUBLE_ROUNDED_FLOAT32
from onnxserve.core.element_types import BY_DTYPE
from onnxserve.core.errors import TooLarge
from onnxserve.core.tensors import Array

# Two float32 values have a shortest form that fails a reader who goes through float64: one rounds
# to its neighbour, and the largest lands above the limit that protobuf's JSON parser checks.
_SAFER_DIGITS = {
    orjson.dumps(shortest): orjson.dumps(safe)
    for shortest, safe in (
        (DOUBLE_ROUNDED_DECIMAL, DOUBLE_ROUNDED_FLOAT32),
        (3.4028235e38, 3.4028234e38),
    )
}
_MAX_EMPTY_LISTS = 1_000_000
# Written by one call, which holds the GIL.
PIECE_VALUES = 32 * 1024
# Looking for a number in bytes costs a tenth of looking for a one-byte string.
_LETTER_E, _LETTER_N = b"en"


def numbers_text(array: Array) -> bytes:
    """Nested lists for an array of bools, integers, float32 or float64. A scalar gets one level."""
    if array.size > PIECE_VALUES:
        return _long_text(array)
    text = orjson.dumps(np.ascontiguousarray(array), option=orjson.OPT_SERIALIZE_NUMPY)
    if array.dtype.kind != "f":
        return text
    if array.itemsize == 4 and _LETTER_E in text:
        for shortest, safe in _SAFER_DIGITS.items():
            text = text.replace(shortest, safe)
    if _LETTER_N in text:
        # orjson has written each NaN and infinity as null.
        names = [_non_finite_name(number) for number in array[~np.isfinite(array)].tolist()]
        text = b"".join(chain.from_iterable(zip(text.split(b"null"), [*names, b""], strict=True)))
    return text


def _non_finite_name(number: float) -> bytes:
    if number != number:
        return b'"NaN"'
    return b'"Infinity"' if number > 0 else b'"-Infinity"'


def tensor_json(array: Array) -> Any:
    """Something that orjson writes as the tensor's nested lists, or as a scalar's one value."""
    if not array.size:
        # A shape such as [2**40, 0] costs nothing in memory, but would be that many brackets.
        if math.prod(takewhile(bool, array.shape)) > _MAX_EMPTY_LISTS:
            raise TooLarge(f"an empty output of shape {list(array.shape)} is too large for JSON")
        return array.tolist()
    if array.size > PIECE_VALUES:
        return orjson.Fragment(_long_text(array))
    if array.dtype.hasobject:
        return _strings_json(array)
    text = numbers_text(as_ordinary_numbers(array))
    return orjson.Fragment(text if array.ndim else text[1:-1])


def _strings_json(array: Array) -> Any:
    items = array.ravel().tolist()
    if bytes not in set(map(type, items)):
        return array.tolist()
    written = [base64_object(each) if type(each) is bytes else each for each in items]
    return np.fromiter(written, object, len(written)).reshape(array.shape).tolist()


def base64_object(item: str | bytes) -> dict[str, str]:
    """TensorFlow Serving's form for bytes."""
    return {"b64": base64.b64encode(item.encode() if isinstance(item, str) else item).decode()}


def rows_text(array: Array) -> list[bytes]:
    """The JSON of each row. The numbers are written in one go, and then cut apart."""
    if array.size > PIECE_VALUES:
        if array.size > PIECE_VALUES * len(array):
            return list(map(_long_text, array))
        return [row for piece in _row_pieces(array) for row in rows_text(piece)]
    if not array.size or array.dtype.hasobject:
        # Each result of orjson keeps its whole buffer of 4 KiB, and a copy does not.
        return [bytes(memoryview(text)) for text in map(orjson.dumps, tensor_json(array))]
    text = numbers_text(as_ordinary_numbers(array))[1:-1]
    if array.ndim == 1:
        return text.split(b",")
    closing, opening = b"]" * (array.ndim - 1), b"[" * (array.ndim - 1)
    return text.replace(closing + b"," + opening, closing + b"\n" + opening).split(b"\n")


def _long_text(array: Array) -> bytes:
    text = io.BytesIO()
    text.writelines(_text_pieces(array))
    return text.getvalue()


def _text_pieces(array: Array) -> Iterator[bytes]:
    for index, piece in enumerate(_row_pieces(array)):
        yield b"," if index else b"["
        if piece.size > PIECE_VALUES:
            yield from _text_pieces(piece[0])
        else:
            yield orjson.dumps(tensor_json(piece))[1:-1]
    yield b"]"


def _row_pieces(array: Array) -> Iterator[Array]:
    """Each is small, or else a single row."""
    step = max(PIECE_VALUES * len(array) // array.size, 1)
    return (array[start : start + step] for start in range(0, len(array), step))


def as_ordinary_numbers(array: Array) -> Array:
    """The same values in a type that `numbers_text` takes."""
    element = BY_DTYPE[array.dtype]
    if element.in_numpy:
        return array.astype(np.float32) if element.name == "float16" else array
    if element.family == "float":
        return small_floats.to_float32(array, element)
    codes = array.view(np.int8)
    lowest, highest = element.integer_range
    return np.where(codes > highest, codes + 2 * lowest, codes)
