"""Writes `predictions` and `outputs`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import orjson

from onnxserve.codecs.json_values.groups import HOLE, filled
from onnxserve.codecs.json_values.writing import base64_object, rows_text, tensor_json
from onnxserve.codecs.plain_json.reading import USE_COLUMN_FORM
from onnxserve.core.errors import InvalidInput, quoted
from onnxserve.core.signature import OutputSpec, Signature
from onnxserve.core.tensors import Array, Stack, Value, first_of
from onnxserve.core.value_types import describe_value


def write_replies(
    outputs: Mapping[str, Stack], signature: Signature, instance_count: int | None
) -> list[bytes]:
    """One output stands bare; several are keyed by name."""
    name, first = next(iter(outputs.items()))
    specs, count = signature.outputs, len(first)
    if instance_count is None:
        columns = [_member_texts(stack, specs[name]) for name, stack in outputs.items()]
        keyed = dict.fromkeys(outputs, HOLE) if len(outputs) > 1 else HOLE
        return filled({"outputs": keyed}, columns, count)
    require_rows(outputs, signature, instance_count)
    if len(outputs) == 1 and (isinstance(first, np.ndarray) or first[0] is not None):
        texts = _member_texts(first, specs[name])
    else:
        texts = _lists(write_rows(outputs, signature, instance_count), instance_count)
    return filled({"predictions": HOLE}, [texts], count)


def write_rows(
    outputs: Mapping[str, Stack], signature: Signature, instance_count: int
) -> list[bytes]:
    """The prediction for each instance of each request."""
    specs = signature.outputs
    columns = [_output_rows(own, specs[name], instance_count) for name, own in outputs.items()]
    return _objects(tuple(outputs), columns) if len(outputs) > 1 else columns[0]


def require_rows(outputs: Mapping[str, Stack], signature: Signature, instance_count: int) -> None:
    for name, stack in outputs.items():
        value = first_of(stack)
        if value is not None and not has_a_row_each(
            value, name in signature.batched_outputs, instance_count
        ):
            raise InvalidInput(
                f"output {quoted(name)} is {describe_value(value)}, which is not a row for each of "
                f"the {instance_count} instances; {USE_COLUMN_FORM}, or leave it out with "
                '"output_filter"'
            )


def has_a_row_each(value: Value, is_batched: bool, instance_count: int) -> bool:
    if isinstance(value, np.ndarray):
        return is_batched and value.shape[:1] == (instance_count,)
    return isinstance(value, list) and len(value) == instance_count and isinstance(value[0], dict)


def _member_texts(stack: Stack, spec: OutputSpec) -> list[bytes]:
    if not isinstance(stack, np.ndarray):
        return [orjson.dumps(value_json(each)) for each in stack]
    if spec.from_zipmap:
        rows = _score_rows(stack, spec)
        return _lists(rows, stack.shape[1]) if rows else [b"[]"] * len(stack)
    return rows_text(_as_written(stack, spec))


def _output_rows(stack: Stack, spec: OutputSpec, instance_count: int) -> list[bytes]:
    """Those of all the requests, one after another."""
    if not isinstance(stack, np.ndarray):
        return list(map(orjson.dumps, value_json(stack[0]) or [None] * instance_count))
    if spec.from_zipmap:
        return _score_rows(stack, spec)
    rows = stack.reshape(len(stack) * instance_count, *stack.shape[2:])
    return rows_text(_as_written(rows, spec))


def _as_written(array: Array, spec: OutputSpec) -> Array:
    """As in TensorFlow Serving, a string output whose name ends in `_bytes` is in base64."""
    if array.dtype.hasobject and spec.name.endswith("_bytes"):
        return np.asarray(np.vectorize(base64_object, otypes=[object])(array))
    return array


def value_json(value: Value) -> Any:
    if isinstance(value, np.ndarray):
        return tensor_json(value)
    if isinstance(value, list):
        return list(map(value_json, value))
    if isinstance(value, dict):
        # The runtime's maps hold float32, which it hands over as Python floats.
        numbers = rows_text(np.array(list(value.values()), np.float32))
        return dict(zip(map(str, value), map(orjson.Fragment, numbers), strict=True))
    return None


def _score_rows(scores: Array, spec: OutputSpec) -> list[bytes]:
    """An object of class scores for each row."""
    texts, width = rows_text(scores.ravel()), len(spec.labels)
    return _objects(spec.labels, [texts[column::width] for column in range(width)])


def _objects(keys: tuple[str | int, ...], columns: Sequence[Sequence[bytes]]) -> list[bytes]:
    template = _object_format(keys)
    return [template % row for row in zip(*columns, strict=True)]


def _lists(rows: Sequence[bytes], length: int) -> list[bytes]:
    return [b"[%b]" % b",".join(own) for own in zip(*[iter(rows)] * length, strict=True)]


@functools.lru_cache(maxsize=256)
def _object_format(keys: tuple[str | int, ...]) -> bytes:
    """A JSON object with a %b for each value."""
    members = (orjson.dumps(str(key)).replace(b"%", b"%%") + b":%b" for key in keys)
    return b"{%b}" % b",".join(members)
