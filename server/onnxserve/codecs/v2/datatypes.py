"""The element types that the protocol has, and which of a model's values it can therefore carry."""

from urllib.parse import quote

from onnxserve.core.element_types import BY_NAME, BYTES, ElementType
from onnxserve.core.errors import InvalidInput
from onnxserve.core.value_types import TensorType, ValueType, present_type

DATATYPES: dict[ElementType, str] = {
    BY_NAME[name]: datatype
    for name, datatype in {
        **{
            f"{sign}int{bits}": f"{sign}int{bits}".upper()
            for sign in ("", "u")
            for bits in (8, 16, 32, 64)
        },
        "bool": "BOOL",
        "float16": "FP16",
        "float32": "FP32",
        "float64": "FP64",
        "bfloat16": "BF16",
        "string": "BYTES",
    }.items()
} | {BYTES: "BYTES"}


def carried_type(declared: ValueType) -> TensorType | None:
    """An optional tensor is carried as a tensor that may be left out."""
    tensor = present_type(declared)
    return tensor if isinstance(tensor, TensorType) and tensor.element in DATATYPES else None


def cannot_carry(label: str, declared: ValueType, model_name: str) -> InvalidInput:
    return InvalidInput(
        f"{label} is {declared}, which the Open Inference Protocol cannot carry; use "
        f"POST /v1/models/{quote(model_name, safe='')}:predict, or gRPC's PredictionService"
    )
