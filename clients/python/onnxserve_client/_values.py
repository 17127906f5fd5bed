"""numpy arrays, and lists and dicts of them, to and from protobuf. No value is ever cast."""

import importlib
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnxserve_client._generated import prediction_service_pb2 as pb

Array: TypeAlias = NDArray[Any]
Input: TypeAlias = (
    "Array | np.generic | str | bytes | Sequence[Input] | Mapping[Any, np.generic] | None"
)


class _Element(NamedTuple):
    number: int
    dtype_name: str
    field: str = "int32_data"  # Where a reply that is not raw has the values.
    entry_dtype: str = ""  # Of that field's entries, where they are bit patterns.
    bits: int = 0  # Where several elements share a byte.


_T = pb.TensorProto
_ELEMENTS = (
    _Element(_T.FLOAT, "float32", "float_data"),
    _Element(_T.DOUBLE, "float64", "double_data"),
    _Element(_T.BOOL, "bool"),
    _Element(_T.INT8, "int8"),
    _Element(_T.INT16, "int16"),
    _Element(_T.INT32, "int32"),
    _Element(_T.INT64, "int64", "int64_data"),
    _Element(_T.UINT8, "uint8"),
    _Element(_T.UINT16, "uint16"),
    _Element(_T.UINT32, "uint32", "uint64_data"),
    _Element(_T.UINT64, "uint64", "uint64_data"),
    _Element(_T.FLOAT16, "float16", entry_dtype="uint16"),
    _Element(_T.BFLOAT16, "bfloat16", entry_dtype="uint16"),
    _Element(_T.FLOAT8E4M3FN, "float8_e4m3fn", entry_dtype="uint8"),
    _Element(_T.FLOAT8E4M3FNUZ, "float8_e4m3fnuz", entry_dtype="uint8"),
    _Element(_T.FLOAT8E5M2, "float8_e5m2", entry_dtype="uint8"),
    _Element(_T.FLOAT8E5M2FNUZ, "float8_e5m2fnuz", entry_dtype="uint8"),
    _Element(_T.FLOAT8E8M0, "float8_e8m0fnu", entry_dtype="uint8"),
    _Element(_T.FLOAT4E2M1, "float4_e2m1fn", entry_dtype="uint8", bits=4),
    _Element(_T.INT4, "int4", entry_dtype="uint8", bits=4),
    _Element(_T.UINT4, "uint4", entry_dtype="uint8", bits=4),
    _Element(_T.INT2, "int2", entry_dtype="uint8", bits=2),
    _Element(_T.UINT2, "uint2", entry_dtype="uint8", bits=2),
)
_BY_NAME = {element.dtype_name: element for element in _ELEMENTS}
_BY_NUMBER = {element.number: element for element in _ELEMENTS}
_TEXT_KINDS = "OSTU"


def write_inputs(request: pb.PredictRequest, inputs: Mapping[str, Input]) -> None:
    if not isinstance(inputs, Mapping):
        raise TypeError(
            f"inputs is a {type(inputs).__name__}; expected a dict by input name, "
            "which metadata() lists"
        )
    for name, value in inputs.items():
        if _is_text(value):
            _write_tensor(request.inputs[name], np.array(value, object), name)
        elif isinstance(value, np.ndarray | np.generic):
            _write_tensor(request.inputs[name], value, name)
        else:
            _write_value(request.values[name], value, name)


def read_outputs(reply: pb.PredictResponse) -> dict[str, Any]:
    outputs = {name: _read_tensor(tensor) for name, tensor in reply.outputs.items()}
    return outputs | {name: _read_value(value) for name, value in reply.values.items()}


def _is_text(value: object) -> bool:
    """Or a file's bytes. Both have only one element type, so they need no array to state it."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_text, value))
    return isinstance(value, str | bytes) and not isinstance(value, np.generic)


def _write_value(target: pb.Value, value: Input, name: str) -> None:
    if isinstance(value, np.ndarray | np.generic):
        _write_tensor(target.tensor, value, name)
    elif isinstance(value, list | tuple):
        target.sequence.SetInParent()
        for item in value:
            _write_value(target.sequence.values.add(), item, name)
    elif isinstance(value, Mapping):
        _write_map(target.map, value, name)
    elif isinstance(value, os.PathLike):
        raise TypeError(f"input {name!r} holds a path; send the file as path.read_bytes()")
    elif value is not None:
        raise TypeError(
            f"input {name!r} holds a Python {type(value).__name__}, which has no element type; "
            "make it an array, as in np.array(values, np.float32)"
        )


def _write_map(target: pb.Value.Map, entries: Mapping[Any, np.generic], name: str) -> None:
    if all(isinstance(key, str) for key in entries):
        keys = np.array(list(entries), object)
    elif all(isinstance(key, int | np.integer) for key in entries):
        keys = np.array([int(key) for key in entries], np.int64)
    else:
        raise TypeError(f"the keys of input {name!r} must be all text or all integers")
    kinds = {type(value) for value in entries.values()}
    if len(kinds) > 1 or not all(issubclass(kind, np.generic) for kind in kinds):
        raise TypeError(f"the values of input {name!r} need one numpy type, as in np.float32(1)")
    _write_tensor(target.keys, keys, name)
    values = np.array(list(entries.values())) if entries else np.zeros(0, np.float32)
    _write_tensor(target.values, values, name)


def _write_tensor(target: pb.TensorProto, value: Array | np.generic, name: str) -> None:
    if np.ma.is_masked(value):
        raise TypeError(f"input {name!r} has masked elements; fill them first")
    array = np.asarray(value)
    target.dims.extend(array.shape)
    if array.dtype.kind in _TEXT_KINDS:
        target.data_type = _T.STRING
        target.string_data.extend(_utf8(item, name) for item in array.ravel().tolist())
        return
    element = _BY_NAME.get(array.dtype.name)
    if element is None:
        raise TypeError(f"input {name!r} has the type {array.dtype}, which cannot be served")
    target.data_type = element.number
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    patterns = array.ravel().view(f"u{array.itemsize}")
    if element.bits:
        patterns = _pack(patterns, element.bits)
    target.raw_data = patterns.astype(f"<u{array.itemsize}", copy=False).tobytes()


def _utf8(item: object, name: str) -> bytes:
    if isinstance(item, str):
        return item.encode()
    if isinstance(item, bytes):
        return item
    raise TypeError(f"input {name!r} holds a {type(item).__name__} among objects; expected text")


def _read_value(value: pb.Value) -> Any:
    match value.WhichOneof("kind"):
        case "tensor":
            return _read_tensor(value.tensor)
        case "sequence":
            return [_read_value(item) for item in value.sequence.values]
        case "map":
            keys = _read_tensor(value.map.keys).tolist()
            return dict(zip(keys, _read_tensor(value.map.values), strict=True))
    return None


def _read_tensor(tensor: pb.TensorProto) -> Array:
    shape = tuple(tensor.dims)
    if tensor.data_type == _T.STRING:
        try:
            return np.array([text.decode() for text in tensor.string_data], object).reshape(shape)
        except UnicodeDecodeError:  # Encoded files, from a Python model.
            return np.array(list(tensor.string_data), object).reshape(shape)
    element = _BY_NUMBER[tensor.data_type]
    dtype = _dtype(element.dtype_name)
    if tensor.HasField("raw_data"):
        # astype also copies, so the caller can write to the result.
        flat = np.frombuffer(tensor.raw_data, f"<u{dtype.itemsize}").astype(f"u{dtype.itemsize}")
    else:
        flat = np.fromiter(getattr(tensor, element.field), element.entry_dtype or dtype)
    if element.bits:
        flat = _unpack(flat, element.bits)[: math.prod(shape)]
    return flat.view(dtype).reshape(shape)


def _dtype(name: str) -> np.dtype[Any]:
    if name in np.sctypeDict:
        return np.dtype(name)
    try:
        small_types = importlib.import_module("ml_dtypes")
    except ImportError:
        raise ImportError(f"an output is {name}, which numpy lacks; install ml_dtypes") from None
    dtype: np.dtype[Any] = np.dtype(getattr(small_types, name))
    return dtype


def _pack(patterns: Array, bits: int) -> Array:
    low_bits = np.unpackbits(patterns[:, None], axis=1, count=bits, bitorder="little")
    return np.packbits(low_bits, bitorder="little")


def _unpack(packed: Array, bits: int) -> Array:
    rows = np.unpackbits(packed, bitorder="little").reshape(-1, bits)
    return np.packbits(rows, axis=1, bitorder="little").ravel()
