"""Writes arrays as strict JSON whose numbers read back to the same bits."""

from itertools import chain

import numpy as np
import orjson

from onnxserve.core.tensors import Array
from onnxserve.dialects.shared.json_elements import DOUBLE_ROUNDED_DECIMAL, DOUBLE_ROUNDED_FLOAT32

# Two float32 values have a shortest form that fails a reader who goes through float64: one rounds
# to its neighbour, and the largest lands above the limit that protobuf's JSON parser checks.
_SAFER_DIGITS = {
    orjson.dumps(shortest): orjson.dumps(safe)
    for shortest, safe in (
        (DOUBLE_ROUNDED_DECIMAL, DOUBLE_ROUNDED_FLOAT32),
        (3.4028235e38, 3.4028234e38),
    )
}


def numbers_text(array: Array) -> bytes:
    """Nested lists for an array of bools, integers, float32 or float64, of rank 1 or more."""
    text = orjson.dumps(np.ascontiguousarray(array), option=orjson.OPT_SERIALIZE_NUMPY)
    if array.dtype.kind != "f":
        return text
    if array.itemsize == 4 and b"e" in text:
        for shortest, safe in _SAFER_DIGITS.items():
            text = text.replace(shortest, safe)
    if b"n" in text:
        # orjson has written each NaN and infinity as null.
        names = [_non_finite_name(number) for number in array[~np.isfinite(array)].tolist()]
        text = b"".join(chain.from_iterable(zip(text.split(b"null"), [*names, b""], strict=True)))
    return text


def _non_finite_name(number: float) -> bytes:
    if number != number:
        return b'"NaN"'
    return b'"Infinity"' if number > 0 else b'"-Infinity"'
