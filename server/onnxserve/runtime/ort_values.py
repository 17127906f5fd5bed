"""Converts to and from OrtValues, for the element types that numpy lacks.

`run` cannot return such types, and `run_with_ort_values` takes and gives nothing but OrtValues.
Bytes are copied by address: the binding's own conversions mislabel or overrun several of them.
"""

import ctypes
import functools
import math

import numpy as np
from onnxruntime import InferenceSession, OrtValue

from onnxserve.core.element_types import BY_DTYPE, BY_NUMBER, STRING, ElementType
from onnxserve.core.errors import InvalidInput
from onnxserve.core.tensors import Array, Value, pack, unpack
from onnxserve.core.value_types import SequenceType, TensorType, ValueType, present_type
from onnxserve.runtime.small_graphs import small_session
from onnxserve.schemas.onnx_messages import onnx_pb


def to_ort_value(value: Value, declared: ValueType, label: str) -> OrtValue:
    declared = present_type(declared)
    if isinstance(value, np.ndarray):
        return tensor_to_ort_value(value)
    if isinstance(declared, SequenceType) and isinstance(declared.item, TensorType):
        assert isinstance(value, list)
        return _sequence(
            [to_ort_value(item, declared.item, label) for item in value], declared.item
        )
    raise InvalidInput(
        f"onnxruntime cannot take {label}, a {declared}, in a run that returns bfloat16 or a "
        "smaller type; leave those outputs out"
    )


def tensor_to_ort_value(array: Array) -> OrtValue:
    element = BY_DTYPE[array.dtype]
    if element is STRING:
        return _string_tensor(array)
    stored = pack(array)
    value = OrtValue.ortvalue_from_shape_and_type(list(array.shape), element.number)
    _copy(value.data_ptr(), value.tensor_size_in_bytes(), stored.ctypes.data, stored.nbytes)
    return value


def from_ort_value(value: OrtValue, declared: ValueType) -> Value:
    """Always copies, because an output may be an input's own memory."""
    if not value.has_value():
        return None
    if not value.is_tensor():
        converted: Value = _echo(present_type(declared)).run(None, {"value": value})[0]
        return converted
    element = BY_NUMBER[value.element_type()]
    if element is STRING:
        return np.array(value.numpy(), STRING.dtype)
    return _read_tensor(value, element)


def _read_tensor(value: OrtValue, element: ElementType) -> Array:
    shape = value.shape()
    count = math.prod(shape)
    stored = np.empty(element.raw_size_bytes(count) // element.storage.itemsize, element.storage)
    _copy(stored.ctypes.data, stored.nbytes, value.data_ptr(), value.tensor_size_in_bytes())
    return unpack(stored, element, count).reshape(shape)


def _copy(target: int, target_bytes: int, source: int, source_bytes: int) -> None:
    if target_bytes != source_bytes:
        raise RuntimeError(f"a tensor of {source_bytes} bytes does not fit {target_bytes}")
    if source_bytes:
        ctypes.memmove(target, source, source_bytes)


def _string_tensor(array: Array) -> OrtValue:
    texts = [text.encode() for text in array.ravel()]
    tensor = onnx_pb.TensorProto(dims=array.shape, data_type=STRING.number, string_data=texts)
    content = onnx_pb.AttributeProto(name="value", type=onnx_pb.AttributeProto.TENSOR, t=tensor)
    nodes = [
        onnx_pb.NodeProto(op_type="Constant", output=["constant"], attribute=[content]),
        # The copy outlives the session; the constant itself would not.
        onnx_pb.NodeProto(op_type="Identity", input=["constant"], output=["copy"]),
    ]
    return small_session(nodes, {}, "copy").run_with_ort_values(None, {})[0]


def _sequence(items: list[OrtValue], item_type: TensorType) -> OrtValue:
    feed = {f"item{index}": item for index, item in enumerate(items)}
    node = onnx_pb.NodeProto(op_type="SequenceConstruct", input=feed, output=["sequence"])
    if not items:
        node.op_type = "SequenceEmpty"
        node.attribute.add(name="dtype", type="INT", i=item_type.element.number)
    session = small_session([node], dict.fromkeys(feed, item_type), "sequence")
    return session.run_with_ort_values(None, feed)[0]


@functools.lru_cache(maxsize=64)
def _echo(value_type: ValueType) -> InferenceSession:
    """`run` accepts an OrtValue of any kind, and returns it as Python objects."""
    return small_session([], {"value": value_type}, "value")
