"""Sample inputs: from a config's nested lists, and to a body that a person can paste."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson

from onnxserve.core.signature import Signature
from onnxserve.core.tensors import Value
from onnxserve.core.value_types import TensorType
from onnxserve.dialects.tensorproto.json_writing import tensor_object

_MAX_EXAMPLE_ELEMENTS = 64


def read_sample(sample: Mapping[str, Any], signature: Signature) -> dict[str, Value]:
    inputs: dict[str, Value] = {}
    for name, nested in sample.items():
        declared = signature.input(name).type
        assert isinstance(declared, TensorType)
        inputs[name] = np.array(nested, declared.element.dtype)
    return inputs


def example_body(inputs: Mapping[str, Value], signature: Signature) -> str | None:
    """None where the inputs are too long to paste, or are not all tensors."""
    arrays = {name: value for name, value in inputs.items() if isinstance(value, np.ndarray)}
    if len(arrays) < len(inputs) or sum(a.size for a in arrays.values()) > _MAX_EXAMPLE_ELEMENTS:
        return None
    tensors = {name: tensor_object(array, is_raw=False) for name, array in arrays.items()}
    return orjson.dumps({"inputs": tensors}).decode()
