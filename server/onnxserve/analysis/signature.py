"""A model's true signature. Only the file tells a scalar from an unknown rank."""

import re
from collections.abc import Collection, Mapping, Sequence

from onnxserve.analysis.nan_fates import with_nan_fates
from onnxserve.core.element_types import BY_NAME, BY_NUMBER, FLOAT32
from onnxserve.core.signature import InputSpec, OutputSpec, Signature
from onnxserve.core.value_types import (
    Dimension,
    MapType,
    OptionalType,
    SequenceType,
    TensorType,
    UnsupportedType,
    ValueType,
    innermost_type,
)
from onnxserve.schemas.model_file import zipmap_chains
from onnxserve.schemas.onnx_messages import onnx_pb

# What the runtime inferred for an output: its spelling of the type, and the shape.
InferredOutput = tuple[str, Sequence[Dimension]]

_FIRST_IR_WITH_OVERRIDABLE_INITIALIZERS = 4
_MOVERS = frozenset(
    "Identity Cast Reshape Flatten Squeeze Unsqueeze Transpose Dropout QuantizeLinear "
    "DequantizeLinear".split()
)
_RUNTIME_TYPE = re.compile(r"(tensor|seq|optional|map)\((?:(\w+),)?(.+)\)")


def read_signature(model: onnx_pb.ModelProto, inferred: Mapping[str, InferredOutput]) -> Signature:
    graph = model.graph
    initialized = {tensor.name for tensor in graph.initializer}
    initialized.update(sparse.values.name for sparse in graph.sparse_initializer)
    can_override = model.ir_version >= _FIRST_IR_WITH_OVERRIDABLE_INITIALIZERS
    inputs = [
        _input_spec(value, initialized)
        for value in graph.input
        if can_override or value.name not in initialized
    ]
    zipmaps = {name: chain[-1] for name, chain in zipmap_chains(model).items()}
    producers = {name: node for node in graph.node for name in node.output}
    outputs = [
        _scores_spec(value.name, zipmaps[value.name])
        if value.name in zipmaps
        else _output_spec(value, inferred[value.name], _last_operator(value.name, producers))
        for value in graph.output
    ]
    return Signature(with_nan_fates(model, inputs), outputs)


def read_properties(model: onnx_pb.ModelProto) -> dict[str, str]:
    """The header fields that are set, and the model's own key-value pairs, which win."""
    header: dict[str, str | bytes] = {
        "producer_name": model.producer_name,
        "producer_version": model.producer_version,
        "graph_name": model.graph.name,
        "domain": model.domain,
        "description": model.doc_string,
        "model_version": str(model.model_version or ""),
    }
    properties = {key: _text(value) for key, value in header.items() if value}
    return properties | {_text(entry.key): _text(entry.value) for entry in model.metadata_props}


def _text(value: str | bytes) -> str:
    """protobuf hands over a string field as bytes when it is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="replace")


def _input_spec(value: onnx_pb.ValueInfoProto, initialized: Collection[str]) -> InputSpec:
    declared = _declared_type(value.type)
    optional = isinstance(declared, OptionalType) or value.name in initialized
    return InputSpec(value.name, declared, optional)


def _output_spec(
    value: onnx_pb.ValueInfoProto, inferred: InferredOutput, operator: str
) -> OutputSpec:
    declared = _declared_type(value.type)
    if isinstance(innermost_type(declared), UnsupportedType) or (
        isinstance(declared, TensorType) and declared.shape is None
    ):
        declared = _inferred_type(*inferred)
    return OutputSpec(value.name, declared, last_operator=operator)


def _last_operator(name: str, producers: Mapping[str, onnx_pb.NodeProto]) -> str:
    for _ in producers:  # A file may hold a cycle.
        if (node := producers.get(name)) is None:
            break
        if node.op_type not in _MOVERS or not node.input:
            return _text(node.op_type)
        name = node.input[0]
    return ""


def _scores_spec(name: str, zipmap: onnx_pb.NodeProto) -> OutputSpec:
    keys: list[str | int] = []
    for attribute in zipmap.attribute:
        keys += [*attribute.ints, *map(_text, attribute.strings)]
    labels = tuple(keys)
    return OutputSpec(name, TensorType(FLOAT32, (None, len(labels))), labels, labels)


def _declared_type(declared: onnx_pb.TypeProto) -> ValueType:
    kind = declared.WhichOneof("value")
    if kind == "tensor_type" and declared.tensor_type.elem_type in BY_NUMBER:
        tensor = declared.tensor_type
        shape = tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
        return TensorType(BY_NUMBER[tensor.elem_type], shape)
    if kind == "sequence_type":
        return SequenceType(_declared_type(declared.sequence_type.elem_type))
    if kind == "optional_type":
        return OptionalType(_declared_type(declared.optional_type.elem_type))
    if kind == "map_type" and declared.map_type.key_type in BY_NUMBER:
        item = _declared_type(declared.map_type.value_type)
        if isinstance(item, TensorType):
            return MapType(BY_NUMBER[declared.map_type.key_type], item)
    return UnsupportedType((kind or "unknown").removesuffix("_type"))


def _dimension(dimension: onnx_pb.TensorShapeProto.Dimension) -> Dimension:
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return int(dimension.dim_value)
    return _text(dimension.dim_param) or None


def _inferred_type(spelling: str, shape: Sequence[Dimension]) -> ValueType:
    match = _RUNTIME_TYPE.fullmatch(spelling)
    kind, key, inner = match.groups() if match else ("", "", "")
    if kind == "tensor" and inner in BY_NAME:
        sizes = (None if isinstance(size, int) and size < 0 else size for size in shape)
        return TensorType(BY_NAME[inner], tuple(sizes) or None)
    if kind == "seq":
        return SequenceType(_inferred_type(inner, ()))
    if kind == "optional":
        return OptionalType(_inferred_type(inner, shape))
    if kind == "map" and isinstance(item := _inferred_type(inner, ()), TensorType):
        return MapType(BY_NAME[key], item)
    return UnsupportedType(spelling)
