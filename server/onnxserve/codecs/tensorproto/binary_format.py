"""PredictRequest and PredictResponse as protobuf."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from onnxserve.codecs.stacks import raw_members
from onnxserve.codecs.tensorproto.reply import map_tensors
from onnxserve.codecs.tensorproto.request import WireMap, WireRequest, WireValue, check_depth
from onnxserve.codecs.tensorproto.tensor import FIELD_ELEMENTS, WireTensor, typed_entries
from onnxserve.codecs.typed_fields import field_to_array
from onnxserve.core import tensors
from onnxserve.core.element_types import BY_DTYPE, STRING, ElementType
from onnxserve.core.errors import InvalidInput
from onnxserve.core.signature import Signature
from onnxserve.core.tensors import Array, Stack, Value, first_of
from onnxserve.core.value_types import SequenceType, TensorType, ValueType, present_type
from onnxserve.schemas.generated import prediction_service_pb2 as pb
from onnxserve.schemas.raw_fields import Resolve
from onnxserve.schemas.wire import field_header

_FIELD_NUMBERS = {field.name: field.number for field in pb.TensorProto.DESCRIPTOR.fields}
_OUTPUTS_FIELD = pb.PredictResponse.OUTPUTS_FIELD_NUMBER
_KEY_FIELD, _VALUE_FIELD = 1, 2  # Of any map's entry.
_RAW_TAIL = pb.TensorProto(data_location=pb.TensorProto.DEFAULT).SerializeToString()
_METADATA_PROPS = 16  # ONNX's own TensorProto has these notes.


def read_request(message: pb.PredictRequest, resolve: Resolve = bytes) -> WireRequest:
    _refuse_unknown_fields(message)
    inputs: list[tuple[str, WireValue]] = [
        (name, _read_tensor(tensor, resolve)) for name, tensor in message.inputs.items()
    ]
    if message.values:
        inputs += [(name, _read_value(value, resolve, 1)) for name, value in message.values.items()]
    return WireRequest(
        inputs, list(message.output_filter), message.model_name, message.model_version
    )


def write_replies(
    outputs: Mapping[str, Stack], count: int, signature: Signature, is_raw: bool
) -> list[bytes]:
    """Serialised fields may simply be joined, which also spares a large tensor two copies."""
    columns: list[Iterable[bytes]] = [[b""] * count]
    for name, stack in outputs.items():
        declared = signature.outputs[name].type
        if isinstance(declared, TensorType) and isinstance(stack, np.ndarray):
            head, contents, tail = _tensor_parts(stack, is_raw)
            key, starts = _field(_KEY_FIELD, name.encode()), {}
            for length in set(map(len, contents)):
                start = head(length)
                start = key + field_header(_VALUE_FIELD, len(start) + length + len(tail)) + start
                starts[length] = (
                    field_header(_OUTPUTS_FIELD, len(start) + length + len(tail)) + start
                )
            columns += map(starts.__getitem__, map(len, contents)), contents, repeat(tail)
        else:
            reply = pb.PredictResponse()
            _write_value(reply.values[name], first_of(stack), declared, is_raw)
            columns.append([reply.SerializeToString()])
    return list(map(b"".join, zip(*columns, strict=False)))


def _refuse_unknown_fields(message: Message, harmless_number: int = 0) -> None:
    """They come from another schema, such as TensorFlow's, whose other fields would be misread."""
    unknown: Any = UnknownFieldSet(message)  # Its stubs do not say that it can be iterated.
    for field in unknown:
        if field.field_number != harmless_number:
            raise InvalidInput(
                f"Invalid payload. A {message.DESCRIPTOR.name} has the unknown field "
                f"{field.field_number}; the schema is prediction_service.proto"
            )


def _read_tensor(tensor: pb.TensorProto, resolve: Resolve) -> WireTensor:
    _refuse_unknown_fields(tensor, _METADATA_PROPS)
    # Each read of raw_data copies it, so all fields are read once, together.
    fields = {field.name: value for field, value in tensor.ListFields()}
    return WireTensor(
        list(fields.get("dims", ())),
        fields.get("data_type", 0),
        resolve(fields["raw_data"]) if "raw_data" in fields else None,
        {name: value for name, value in fields.items() if name in FIELD_ELEMENTS},
        bool(fields.get("data_location")) or "external_data" in fields,
        "segment" in fields,
        read_entries,
    )


def read_entries(entries: Sequence[Any], element: ElementType, label: str) -> Array:
    if element.family == "string":
        return tensors.from_byte_strings(entries, element, label)
    return field_to_array(entries, element.dtype)


def _read_value(value: pb.Value, resolve: Resolve, depth: int) -> WireValue:
    check_depth(depth)
    _refuse_unknown_fields(value)
    match value.WhichOneof("kind"):
        case "tensor":
            return _read_tensor(value.tensor, resolve)
        case "sequence":
            _refuse_unknown_fields(value.sequence)
            tensors.check_sequence_length(len(value.sequence.values), "a sequence")
            return [_read_value(item, resolve, depth + 1) for item in value.sequence.values]
        case "map":
            return WireMap(
                _read_tensor(value.map.keys, resolve), _read_tensor(value.map.values, resolve)
            )
    return None


def _tensor_parts(stack: Array, is_raw: bool) -> tuple[Callable[[int], bytes], list[bytes], bytes]:
    """What precedes contents of some length, each request's contents, and what follows them."""
    element = BY_DTYPE[stack.dtype]
    head = pb.TensorProto(dims=stack.shape[1:], data_type=element.number).SerializeToString()
    if is_raw and element is not STRING:
        raw_field = _FIELD_NUMBERS["raw_data"]
        return lambda length: head + field_header(raw_field, length), raw_members(stack), _RAW_TAIL
    field, entries = typed_entries(stack)
    entries = entries.reshape(len(stack), -1)
    if entries.dtype.kind == "f" and entries.size:
        # Packed floats are raw bytes on the wire. This is fast, and keeps a NaN's bits.
        number = _FIELD_NUMBERS[field]
        return lambda length: head + field_header(number, length), raw_members(entries), b""
    rows: Any = entries.tolist()
    if element is STRING:
        rows = list(map(tensors.byte_strings, rows))
    contents = [pb.TensorProto(**{field: row}).SerializeToString() for row in rows]
    return lambda _: head, contents, b""


def _field(number: int, content: bytes) -> bytes:
    return field_header(number, len(content)) + content


def _write_tensor(target: pb.TensorProto, array: Array, is_raw: bool) -> None:
    head, (content,), tail = _tensor_parts(array[None], is_raw)
    target.MergeFromString(head(len(content)) + content + tail)


def _write_value(target: pb.Value, value: Value, declared: ValueType, is_raw: bool) -> None:
    declared = present_type(declared)
    if isinstance(value, np.ndarray):
        _write_tensor(target.tensor, value, is_raw)
    elif isinstance(value, list):
        assert isinstance(declared, SequenceType)
        target.sequence.SetInParent()
        for item in value:
            _write_value(target.sequence.values.add(), item, declared.item, is_raw)
    elif value is not None:
        keys, values = map_tensors(value, declared)
        _write_tensor(target.map.keys, keys, is_raw)
        _write_tensor(target.map.values, values, is_raw)
