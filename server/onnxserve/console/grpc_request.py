"""Turns a plain JSON request into the PredictRequest that means the same, for grpcurl.

The page could not do this without a second copy of the rules for aliases, features and types.
"""

from typing import Any

import numpy as np
import orjson

from onnxserve.core.model_info import ModelInfo
from onnxserve.core.tensors import Value
from onnxserve.core.value_types import SequenceType, TensorType, ValueType, present_type
from onnxserve.dialects.plain_json.reading import read_request
from onnxserve.dialects.shared.json_text import parse_json
from onnxserve.dialects.tensorproto.json_writing import tensor_object
from onnxserve.dialects.tensorproto.reply import map_tensors


def grpc_request(body: bytes, info: ModelInfo, version: str, max_values: int) -> bytes:
    """With an empty `version`, the request names none."""
    plain = read_request(parse_json(body, b"", max_values), info.signature)
    info.signature.check_inputs(plain.inputs)
    inputs, values = {}, {}
    for name, value in plain.inputs.items():
        declared = info.signature.inputs[name].type
        if isinstance(declared, TensorType) and isinstance(value, np.ndarray):
            inputs[name] = tensor_object(value, is_raw=False)
        else:
            values[name] = _value_object(value, declared)
    members = {
        "modelName": info.name,
        "modelVersion": version,
        "inputs": inputs,
        "values": values,
        "outputFilter": plain.output_filter,
    }
    return orjson.dumps({key: member for key, member in members.items() if member})


def _value_object(value: Value, declared: ValueType) -> dict[str, Any]:
    declared = present_type(declared)
    if value is None:
        return {}
    if isinstance(value, np.ndarray):
        return {"tensor": tensor_object(value, is_raw=False)}
    if isinstance(value, list):
        assert isinstance(declared, SequenceType)
        return {"sequence": {"values": [_value_object(item, declared.item) for item in value]}}
    keys, items = (tensor_object(each, is_raw=False) for each in map_tensors(value, declared))
    return {"map": {"keys": keys, "values": items}}
