"""The one table of element types, which every codec and the runtime share.

A type that numpy lacks is held as one unsigned bit pattern per element, under a structured dtype
named after it. So every tensor is an array of its true shape, and its dtype tells its type.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

Family = Literal["float", "int", "uint", "bool", "string"]


@dataclass(frozen=True, slots=True, eq=False)
class ElementType:
    number: int  # ONNX's TensorProto.DataType.
    onnx_name: str
    name: str  # As numpy would spell it; used in messages and metadata.
    family: Family
    bits: int  # In raw form; 0 for strings.
    typed_field: str  # The TensorProto field that holds it when raw_data does not.
    dtype: np.dtype[Any]
    storage: np.dtype[Any]  # `dtype`, or the plain integer type under it.
    in_numpy: bool

    @property
    def integer_range(self) -> tuple[int, int]:
        """The lowest and highest value; for a float type, those of its bit pattern."""
        if self.family == "int":
            return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1
        return 0, 2**self.bits - 1

    def raw_size_bytes(self, element_count: int) -> int:
        return (element_count * self.bits + 7) // 8

    def __reduce__(self) -> tuple[Any, ...]:
        """They are told apart by identity, so another process must get its own."""
        return _by_name, (self.name,)


def _by_name(name: str) -> ElementType:
    return BYTES if name == BYTES.name else BY_NAME[name]


def _row(
    number: int, onnx_name: str, name: str, family: Family, bits: int, typed_field: str
) -> ElementType:
    in_numpy = number <= 13
    if in_numpy:
        dtype = storage = np.dtype(object if family == "string" else name)
    else:
        storage = np.dtype(np.uint16 if bits == 16 else np.uint8)
        dtype = np.dtype([(name, storage)])
    return ElementType(number, onnx_name, name, family, bits, typed_field, dtype, storage, in_numpy)


ELEMENT_TYPES = (
    _row(1, "FLOAT", "float32", "float", 32, "float_data"),
    _row(2, "UINT8", "uint8", "uint", 8, "int32_data"),
    _row(3, "INT8", "int8", "int", 8, "int32_data"),
    _row(4, "UINT16", "uint16", "uint", 16, "int32_data"),
    _row(5, "INT16", "int16", "int", 16, "int32_data"),
    _row(6, "INT32", "int32", "int", 32, "int32_data"),
    _row(7, "INT64", "int64", "int", 64, "int64_data"),
    _row(8, "STRING", "string", "string", 0, "string_data"),
    _row(9, "BOOL", "bool", "bool", 8, "int32_data"),
    _row(10, "FLOAT16", "float16", "float", 16, "int32_data"),
    _row(11, "DOUBLE", "float64", "float", 64, "double_data"),
    _row(12, "UINT32", "uint32", "uint", 32, "uint64_data"),
    _row(13, "UINT64", "uint64", "uint", 64, "uint64_data"),
    _row(16, "BFLOAT16", "bfloat16", "float", 16, "int32_data"),
    _row(17, "FLOAT8E4M3FN", "float8_e4m3fn", "float", 8, "int32_data"),
    _row(18, "FLOAT8E4M3FNUZ", "float8_e4m3fnuz", "float", 8, "int32_data"),
    _row(19, "FLOAT8E5M2", "float8_e5m2", "float", 8, "int32_data"),
    _row(20, "FLOAT8E5M2FNUZ", "float8_e5m2fnuz", "float", 8, "int32_data"),
    _row(21, "UINT4", "uint4", "uint", 4, "int32_data"),
    _row(22, "INT4", "int4", "int", 4, "int32_data"),
    _row(23, "FLOAT4E2M1", "float4_e2m1fn", "float", 4, "int32_data"),
    _row(24, "FLOAT8E8M0", "float8_e8m0fnu", "float", 8, "int32_data"),
    _row(25, "UINT2", "uint2", "uint", 2, "int32_data"),
    _row(26, "INT2", "int2", "int", 2, "int32_data"),
)

# ONNX defines these, but onnxruntime loads no model that has them.
UNRUNNABLE_TYPES = {14: "complex64", 15: "complex128", 27: "float6e2m3", 28: "float6e3m2"}

BY_NUMBER = {element.number: element for element in ELEMENT_TYPES}
BY_DTYPE = {element.dtype: element for element in ELEMENT_TYPES}
# Keys are lower case: both ONNX's name and numpy's.
BY_NAME = {
    name: element for element in ELEMENT_TYPES for name in (element.name, element.onnx_name.lower())
}

BOOL = BY_NAME["bool"]
FLOAT32 = BY_NAME["float32"]
FLOAT64 = BY_NAME["float64"]
INT64 = BY_NAME["int64"]
STRING = BY_NAME["string"]
# Strings that hold `bytes` and need not be UTF-8, such as encoded files. No graph takes them.
BYTES = replace(STRING, name="bytes")
