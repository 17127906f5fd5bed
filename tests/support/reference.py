"""onnxruntime called directly, and the comparison of its answers with a server's."""

import ctypes
import re

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

_TYPES_THAT_NUMPY_LACKS = re.compile(r"bfloat16|float8|float4|int4|int2")


def open_session(model, threads=1):
    """Takes a ModelProto or a path."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def run_directly(model, inputs):
    """Outputs by name. Takes what `open_session` takes, or its result."""
    session = model if isinstance(model, onnxruntime.InferenceSession) else open_session(model)
    outputs = session.get_outputs()
    if any(_TYPES_THAT_NUMPY_LACKS.search(output.type) for output in outputs):
        feed = {name: _to_ort_value(value) for name, value in inputs.items()}
        results = map(_from_ort_value, session.run_with_ort_values(None, feed))
    else:
        feed = {
            name: _to_ort_value(value) if is_exotic(value) else value
            for name, value in inputs.items()
        }
        results = session.run(None, feed)
    return {output.name: result for output, result in zip(outputs, results, strict=True)}


def is_exotic(value):
    return isinstance(value, np.ndarray) and bool(_TYPES_THAT_NUMPY_LACKS.search(value.dtype.name))


def _to_ort_value(array):
    tensor = numpy_helper.from_array(array)
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(list(array.shape), tensor.data_type)
    assert value.tensor_size_in_bytes() == len(tensor.raw_data)
    ctypes.memmove(value.data_ptr(), tensor.raw_data, len(tensor.raw_data))
    return value


def _from_ort_value(value):
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    tensor = helper.make_tensor("", value.element_type(), value.shape(), raw, raw=True)
    return numpy_helper.to_array(tensor)


def assert_same(actual, expected, *, any_nan=False):
    """Bit for bit. JSON cannot carry a NaN's bits, so with `any_nan` one NaN equals another."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key], any_nan=any_nan)
    elif isinstance(expected, list):
        assert isinstance(actual, list) and len(actual) == len(expected)
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_same(actual_item, expected_item, any_nan=any_nan)
    elif isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype == object:
            assert actual.tolist() == expected.tolist()
            return
        bits = f"u{expected.itemsize}"
        differs = actual.view(bits) != expected.view(bits)
        if any_nan:
            with np.errstate(invalid="ignore"):
                differs = differs & ~((actual != actual) & (expected != expected))
        assert not differs.any(), f"{actual[differs][:4]} is not {expected[differs][:4]}"
    else:
        assert actual == expected


def zipmap_as_tensor(rows, labels):
    return np.array([[row[label] for label in labels] for row in rows], np.float32)
