"""Writes a PredictResponse as JSON, character for character as ONNX Runtime Server did."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson

from onnxserve.codecs.json_values.groups import HOLE, filled
from onnxserve.codecs.json_values.writing import PIECE_VALUES, rows_text
from onnxserve.codecs.stacks import raw_members
from onnxserve.codecs.tensorproto.json_reading import json_name
from onnxserve.codecs.tensorproto.reply import map_tensors
from onnxserve.codecs.tensorproto.tensor import FIELD_ELEMENTS, typed_entries
from onnxserve.core.element_types import BY_DTYPE, STRING
from onnxserve.core.signature import Signature
from onnxserve.core.tensors import Array, Stack, Value, byte_strings, first_of
from onnxserve.core.value_types import SequenceType, TensorType, ValueType, present_type

_JSON_NAMES = {field: json_name(field) for field in FIELD_ELEMENTS}


def write_replies(
    outputs: Mapping[str, Stack], count: int, signature: Signature, is_raw: bool
) -> list[bytes]:
    reply: dict[str, dict[str, Any]] = {}
    columns: list[list[bytes]] = []
    for name, stack in outputs.items():
        declared = signature.outputs[name].type
        if isinstance(declared, TensorType) and isinstance(stack, np.ndarray):
            reply.setdefault("outputs", {})[name] = _tensor_objects(stack, is_raw, columns)
        else:
            reply.setdefault("values", {})[name] = value_object(first_of(stack), declared, is_raw)
    return filled(reply, columns, count)


def tensor_object(array: Array, is_raw: bool) -> orjson.Fragment:
    columns: list[list[bytes]] = []
    return orjson.Fragment(filled(_tensor_objects(array[None], is_raw, columns), columns, 1)[0])


def _tensor_objects(stack: Array, is_raw: bool, columns: list[list[bytes]]) -> dict[str, Any]:
    """With a HOLE for its data, which it adds to `columns`."""
    element = BY_DTYPE[stack.dtype]
    tensor: dict[str, Any] = {"dims": list(map(str, stack.shape[1:]))} if stack.ndim > 1 else {}
    tensor["dataType"] = element.number
    if is_raw and element is not STRING:
        tensor["rawData"], tensor["dataLocation"] = HOLE, "DEFAULT"
        columns.append([b'"%b"' % base64.b64encode(raw) for raw in raw_members(stack)])
    elif stack.size:
        field, entries = typed_entries(stack)
        tensor[_JSON_NAMES[field]] = HOLE
        columns.append(_entries_texts(entries.reshape(len(stack), -1)))
    return tensor


def _entries_texts(entries: Array) -> list[bytes]:
    if entries.shape[1] > PIECE_VALUES:
        starts = range(0, entries.shape[1], PIECE_VALUES)
        pieces = [_entries_texts(entries[:, at : at + PIECE_VALUES]) for at in starts]
        inner = (b",".join([piece[1:-1] for piece in own]) for own in zip(*pieces, strict=True))
        return [b"".join([b"[", text, b"]"]) for text in inner]
    if entries.dtype.hasobject:
        rows = (map(base64.b64encode, byte_strings(row)) for row in entries.tolist())
        return [b'["%b"]' % b'","'.join(row) for row in rows]
    text = b"\n".join(rows_text(entries))
    if entries.dtype.kind == "f":
        # Whole numbers have no fraction, but for negative zero: readers take `-0` for an integer.
        for end in (b",", b"]"):
            text = text.replace(b".0" + end, end).replace(b"-0" + end, b"-0.0" + end)
    elif entries.itemsize == 8:
        text = text.replace(b",", b'","').replace(b"[", b'["').replace(b"]", b'"]')
    return text.split(b"\n")


def value_object(value: Value, declared: ValueType, is_raw: bool) -> dict[str, Any]:
    declared = present_type(declared)
    if value is None:
        return {}
    if isinstance(value, np.ndarray):
        return {"tensor": tensor_object(value, is_raw)}
    if isinstance(value, list):
        assert isinstance(declared, SequenceType)
        items = [value_object(item, declared.item, is_raw) for item in value]
        return {"sequence": {"values": items} if items else {}}
    keys, values = map_tensors(value, declared)
    return {"map": {"keys": tensor_object(keys, is_raw), "values": tensor_object(values, is_raw)}}
