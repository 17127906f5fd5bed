"""How coarsely a model computes, whatever the types of its outputs."""

from onnxserve.config.model_config import Provider, SessionConfig
from onnxserve.schemas.model_file import all_nodes
from onnxserve.schemas.onnx_messages import onnx_pb

# Ten units in the last place: TF32 and float16 keep 10 bits of a fraction, and bfloat16 keeps 7.
_TEN_BITS, _SEVEN_BITS = 1e-2, 8e-2
_BY_TYPE: dict[int, float] = {
    onnx_pb.TensorProto.FLOAT16: _TEN_BITS,
    onnx_pb.TensorProto.BFLOAT16: _SEVEN_BITS,
}


def rounding_of(outline: onnx_pb.ModelProto, config: SessionConfig) -> float:
    """How far two right answers may differ, as a share of the largest value. 0 for full floats."""
    types = {tensor.data_type for tensor in outline.graph.initializer}
    types |= {value.type.tensor_type.elem_type for value in outline.graph.input}
    casts = (node for node in all_nodes(outline) if node.op_type == "Cast")
    types |= {each.i for node in casts for each in node.attribute if each.name == "to"}
    by_types = [_BY_TYPE.get(each, 0.0) for each in types]
    return max([*by_types, *map(_of_provider, config.execution_providers)])


def _of_provider(provider: Provider) -> float:
    options = provider.options
    if provider.name == "CUDAExecutionProvider":
        return 0.0 if options.get("use_tf32") == "0" else _TEN_BITS
    if "True" in (options.get("trt_bf16_enable"), options.get("trt_int8_enable")):
        return _SEVEN_BITS
    return _TEN_BITS if "tensorrt" in provider.name.lower() else 0.0
