"""Values to and from our messages, by way of the onnx package and none of the server's code."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from support.stubs import pb


def byte_strings(array):
    return [each if isinstance(each, bytes) else each.encode() for each in array.flat]


def to_tensor(array, *, raw):
    if array.dtype == object:
        return pb.TensorProto(dims=array.shape, data_type=8, string_data=byte_strings(array))
    tensor = pb.TensorProto.FromString(numpy_helper.from_array(array).SerializeToString())
    if not raw:
        by_value = array.dtype.kind in "iub" or array.dtype in (np.float32, np.float64)
        entries = np.frombuffer(tensor.raw_data, array.dtype if by_value else f"u{array.itemsize}")
        if array.dtype == bool:
            entries = entries.astype(int)
        tensor.ClearField("raw_data")
        getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type)).extend(entries.tolist())
    return tensor


def from_tensor(tensor):
    if tensor.data_type == onnx.TensorProto.STRING:
        texts = [item.decode() for item in tensor.string_data]
        return np.array(texts, object).reshape(list(tensor.dims))
    return numpy_helper.to_array(onnx.TensorProto.FromString(tensor.SerializeToString()))


def to_value(value, *, raw):
    if value is None:
        return pb.Value()
    if isinstance(value, list):
        return pb.Value(sequence={"values": [to_value(item, raw=raw) for item in value]})
    if isinstance(value, dict):
        keys = np.array(list(value), object if isinstance(next(iter(value), ""), str) else np.int64)
        values = np.array(list(value.values()), np.float32)
        return pb.Value(
            map={"keys": to_tensor(keys, raw=raw), "values": to_tensor(values, raw=raw)}
        )
    return pb.Value(tensor=to_tensor(value, raw=raw))


def from_value(value):
    match value.WhichOneof("kind"):
        case "tensor":
            return from_tensor(value.tensor)
        case "sequence":
            return [from_value(item) for item in value.sequence.values]
        case "map":
            keys, values = from_tensor(value.map.keys), from_tensor(value.map.values)
            return dict(zip(keys.tolist(), values.tolist(), strict=True))
    return None


def to_request(inputs, outputs=(), *, raw):
    request = pb.PredictRequest(output_filter=outputs)
    for name, value in inputs.items():
        if isinstance(value, np.ndarray):
            request.inputs[name].CopyFrom(to_tensor(value, raw=raw))
        else:
            request.values[name].CopyFrom(to_value(value, raw=raw))
    return request


def from_reply(reply):
    outputs = {name: from_tensor(tensor) for name, tensor in reply.outputs.items()}
    return outputs | {name: from_value(value) for name, value in reply.values.items()}
