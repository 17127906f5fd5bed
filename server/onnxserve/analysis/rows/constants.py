"""Facts about tensors that the model file holds."""

import math

import numpy as np

from onnxserve.analysis.rows.facts import Fact, Node, rule, vector
from onnxserve.analysis.rows.sizes import Size
from onnxserve.core import tensors
from onnxserve.core.element_types import BY_NUMBER, FLOAT32
from onnxserve.schemas.onnx_messages import onnx_pb

MAX_ITEMS = 64


def tensor_fact(tensor: onnx_pb.TensorProto) -> Fact:
    shape, element = tuple(map(Size, tensor.dims)), BY_NUMBER.get(tensor.data_type)
    count = math.prod(tensor.dims)
    if element is None or not element.in_numpy or len(shape) > 1 or count > MAX_ITEMS:
        return Fact(shape)
    values = list(getattr(tensor, element.typed_field))
    if tensor.raw_data and len(tensor.raw_data) == element.raw_size_bytes(count):
        values = np.ravel(tensors.from_raw(tensor.raw_data, element, [count], "")).tolist()
    if len(values) != count:  # It is external data.
        return Fact(shape)
    if element.family in ("int", "uint", "bool"):
        return Fact(shape, tuple(Size(int(value)) for value in values))
    return Fact(shape, floats=tuple(values) if element is FLOAT32 else None)


@rule("Constant")
def _constant(node: Node) -> list[Fact]:
    if "value" in node.attributes:
        return [tensor_fact(node.attribute("value"))]
    if "value_int" in node.attributes:
        return [Fact((), (Size(node.attribute("value_int")),))]
    if "value_ints" in node.attributes:
        return [vector(map(Size, node.attribute("value_ints")))]
    if "value_floats" in node.attributes:
        floats = tuple(node.attribute("value_floats"))
        return [Fact((Size(len(floats)),), floats=floats)]
    return [Fact(() if {"value_float", "value_string"} & node.attributes.keys() else None)]
