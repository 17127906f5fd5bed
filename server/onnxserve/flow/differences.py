"""How far two answers to one request lie apart. Pure."""

import base64
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from onnxserve.core.tensors import Array

# Merged and padded runs round differently, by less than this share of an output's largest value.
_RELATIVE_TOLERANCE = 1e-4
_ABSOLUTE_TOLERANCE = 1e-6
# What a task's reply says of the call, and not of the model's answer.
_BOOKKEEPING = ("id", "model", "usage", "meta")


class Difference(NamedTuple):
    parts: list[str]  # The outputs that differ. A task's reply is one part.
    largest: float | None  # Between two floats in the same place, if there are any.


def between_outputs(serving: Mapping[str, Any], shadow: Mapping[str, Any]) -> Difference:
    """An output that only the shadow has would not trouble any caller."""
    parts, gaps = [], []
    for name, value in serving.items():
        pairs = list(_leaves(value, shadow[name])) if name in shadow else [None]
        found = [_gap(*pair) if pair else (True, None) for pair in pairs]
        parts += [name] * any(differs for differs, _ in found)
        gaps += [gap for _, gap in found if gap is not None]
    return Difference(parts, max(gaps, default=None))


def between_replies(serving: bytes, shadow: bytes) -> Difference:
    """Of JSON bodies."""
    return between_outputs({"reply": _answer_in(serving)}, {"reply": _answer_in(shadow)})


def _answer_in(body: bytes) -> Any:
    def with_vector(members: dict[str, Any]) -> dict[str, Any]:
        if type(members.get("embedding")) is str:  # OpenAI's clients ask for base64.
            members["embedding"] = np.frombuffer(base64.b64decode(members["embedding"]), "<f4")
        return members

    document = json.loads(body, object_hook=with_vector)
    for key in _BOOKKEEPING if type(document) is dict else ():
        document.pop(key, None)
    return document


def _leaves(one: Any, other: Any) -> Iterator[tuple[Array, Array] | None]:
    """None stands for a place where they are not even of one form."""
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        for key in one:
            yield from _leaves(one[key], other[key])
    elif isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        if {*map(type, one), *map(type, other)} <= {int, float}:
            yield np.array(one), np.array(other)
        else:
            for pair in zip(one, other, strict=True):
                yield from _leaves(*pair)
    elif isinstance(one, dict | list) or isinstance(other, dict | list):
        yield None
    else:
        yield np.asarray(one), np.asarray(other)


def _gap(one: Array, other: Array) -> tuple[bool, float | None]:
    kinds = {one.dtype.kind, other.dtype.kind}
    if one.shape != other.shape:
        return True, None
    if "f" not in kinds or not kinds <= set("fiu"):
        is_comparable = one.dtype == other.dtype or kinds <= set("iu")
        return not (is_comparable and np.array_equal(one, other)), None
    finite = np.isfinite(one) & np.isfinite(other)
    is_rest_equal = np.array_equal(one[~finite], other[~finite], equal_nan=True)
    values = one[finite].astype(np.float64)
    with np.errstate(over="ignore"):
        gap = min(float(np.abs(values - other[finite]).max(initial=0)), 1e30)
    # Half precision has only three digits to begin with.
    share = 1e-2 if one.dtype == np.float16 else _RELATIVE_TOLERANCE
    tolerance = _ABSOLUTE_TOLERANCE + share * np.abs(values).max(initial=0)
    return bool(gap > tolerance) or not is_rest_equal, gap
