"""Describes inputs and outputs, with the fields of the `ValueInfo` message, for REST and gRPC."""

from typing import Any

from onnxserve.core.element_types import BY_NUMBER
from onnxserve.core.signature import InputSpec, OutputSpec
from onnxserve.core.value_types import MapType, OptionalType, SequenceType, TensorType


def value_info(spec: InputSpec | OutputSpec) -> dict[str, Any]:
    declared = spec.type
    info: dict[str, Any] = {"name": spec.name, "kind": declared.kind, "type": str(declared)}
    while isinstance(declared, SequenceType | OptionalType | MapType):
        if isinstance(declared, MapType):
            info["key_type"] = declared.key.name
        declared = declared.item
    if isinstance(declared, TensorType):
        # Bytes are sent as strings are, so only `type` tells them apart.
        info["element_type"] = BY_NUMBER[declared.element.number].name
        info["data_type"] = declared.element.number
        info["shape"] = [
            {"size": size, "name": ""}
            if isinstance(size, int)
            else {"size": -1, "name": size or ""}
            for size in declared.shape or ()
        ]
        info["unknown_rank"] = declared.shape is None
    if isinstance(spec, InputSpec):
        info["optional"] = spec.optional
        if spec.features:
            info["features"] = list(spec.features)
    elif spec.labels:
        info["labels"] = list(spec.labels)
    return info
