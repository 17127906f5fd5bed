"""Finds the categories that a graph's encoders know, for each input column that reaches one.

It is a guess, fit for made-up inputs and for advice. No request is judged by it.
"""

from collections.abc import Mapping

from onnxserve.analysis.rows.constants import tensor_fact
from onnxserve.core.made_up_inputs import Categories
from onnxserve.core.signature import Signature
from onnxserve.core.value_types import TensorType
from onnxserve.schemas.onnx_messages import onnx_pb

Column = tuple[str, int]  # An input's name, and a place along its last axis.

_MAX_COLUMNS = 1024
_ENCODERS = ("OneHotEncoder", "LabelEncoder")
# The last three fill in what is missing.
_KEEP_VALUES = ("Identity", "Reshape", "Flatten", "Cast", "Imputer", "LabelEncoder", "Where")
_CATEGORY_ATTRIBUTES = ("cats_strings", "cats_int64s", "keys_strings")


def known_categories(model: onnx_pb.ModelProto, signature: Signature) -> Categories:
    found: dict[Column, tuple[str | int, ...]] = {}
    if not any(node.op_type in _ENCODERS for node in model.graph.node):
        return found
    # For each value, the columns of the inputs that its own come from.
    origins: dict[str, list[Column]] = {}
    for spec in signature.required_inputs:
        shape = spec.type.shape if isinstance(spec.type, TensorType) else None
        width = shape[-1] if shape and shape[1:] and isinstance(shape[-1], int) else 1
        origins[spec.name] = [(spec.name, at) for at in range(min(width, _MAX_COLUMNS))]
    imputed: dict[Column, tuple[str | int, ...]] = {}
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        columns = _columns_of(node, origins, constants)[:_MAX_COLUMNS]
        categories = _categories_of(node)
        # A LabelEncoder with a single key is part of an imputer, and that key stands for a gap.
        is_imputer = node.op_type == "LabelEncoder" and len(categories) == 1
        if is_imputer:
            imputed.update(dict.fromkeys(columns, categories))
        if categories and not is_imputer:
            found.update({each: categories + imputed.get(each, ()) for each in columns})
        else:
            origins.update(dict.fromkeys(node.output[:1], columns))
    return found


def _categories_of(node: onnx_pb.NodeProto) -> tuple[str | int, ...]:
    for attribute in node.attribute if node.op_type in _ENCODERS else ():
        if attribute.name in _CATEGORY_ATTRIBUTES:
            return (*(each.decode(errors="replace") for each in attribute.strings), *attribute.ints)
    return ()


def _columns_of(
    node: onnx_pb.NodeProto,
    origins: Mapping[str, list[Column]],
    constants: Mapping[str, onnx_pb.TensorProto],
) -> list[Column]:
    given = [origins[name] for name in node.input if origins.get(name)]
    if node.op_type == "Concat":
        return [column for columns in given for column in columns]
    if given and node.op_type in ("Gather", "ArrayFeatureExtractor") and node.input[1] in constants:
        places = tensor_fact(constants[node.input[1]]).items or ()
        return [given[0][at.factor] for at in places if 0 <= at.factor < len(given[0])]
    return given[0] if given and node.op_type in _KEEP_VALUES + _ENCODERS else []
