"""Throw-away models that make onnxruntime do what its Python binding has no call for."""

from collections.abc import Iterable, Mapping

import onnxruntime

from onnxserve.core.value_types import MapType, OptionalType, SequenceType, TensorType, ValueType
from onnxserve.runtime.options import FATAL_ONLY
from onnxserve.schemas.onnx_messages import onnx_pb

_OPSET = 21
_IR_VERSION = 10


def small_session(
    nodes: Iterable[onnx_pb.NodeProto],
    inputs: Mapping[str, ValueType],
    output: str,
    shares_arena: bool = False,
    provider: tuple[str, Mapping[str, str]] = ("CPUExecutionProvider", {}),
) -> onnxruntime.InferenceSession:
    """A one-thread session. The output's type is inferred, unless it is one of the inputs."""
    declared = {
        name: onnx_pb.ValueInfoProto(name=name, type=_type_proto(value_type))
        for name, value_type in inputs.items()
    }
    graph = onnx_pb.GraphProto(
        name="helper",
        node=nodes,
        input=declared.values(),
        output=[declared.get(output, onnx_pb.ValueInfoProto(name=output))],
    )
    opset = onnx_pb.OperatorSetIdProto(version=_OPSET)
    model = onnx_pb.ModelProto(ir_version=_IR_VERSION, opset_import=[opset], graph=graph)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = shares_arena
    options.add_session_config_entry("session.use_env_allocators", str(int(shares_arena)))
    options.log_severity_level = FATAL_ONLY
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, [provider], enable_fallback=0
    )


def _type_proto(value_type: ValueType) -> onnx_pb.TypeProto:
    proto = onnx_pb.TypeProto()
    match value_type:
        case TensorType(element):
            proto.tensor_type.elem_type = element.number
        case SequenceType(item):
            proto.sequence_type.elem_type.CopyFrom(_type_proto(item))
        case OptionalType(item):
            proto.optional_type.elem_type.CopyFrom(_type_proto(item))
        case MapType(key, item):
            proto.map_type.key_type = key.number
            proto.map_type.value_type.CopyFrom(_type_proto(item))
    return proto
