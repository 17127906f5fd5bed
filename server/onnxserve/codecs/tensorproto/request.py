"""A PredictRequest, whichever format it came in, and its decoding against a signature."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from onnxserve.codecs.tensorproto.tensor import WireTensor, decode_tensor
from onnxserve.core.element_types import BYTES
from onnxserve.core.errors import InvalidInput
from onnxserve.core.signature import Signature
from onnxserve.core.tensors import Value
from onnxserve.core.value_types import (
    MapType,
    SequenceType,
    TensorType,
    ValueType,
    present_type,
)

# Models nest values two or three deep; the limit bounds recursion on a caller's message.
MAX_VALUE_DEPTH = 8
_FILES = TensorType(BYTES, (None,))


class WireMap(NamedTuple):
    keys: WireTensor
    values: WireTensor


WireValue: TypeAlias = "WireTensor | WireMap | list[WireValue] | None"


@dataclass(slots=True)
class WireRequest:
    inputs: list[tuple[str, WireValue]]  # From both `inputs` and `values`.
    output_filter: Sequence[str]
    model_name: str
    model_version: str

    @property
    def is_raw(self) -> bool:
        """Outputs are raw when every input tensor was, even an empty one, or there was none."""
        return all(_is_raw(value) for _, value in self.inputs)


def decode_inputs(request: WireRequest, signature: Signature) -> dict[str, Value]:
    inputs: dict[str, Value] = {}
    for name, wire in request.inputs:
        spec = signature.input(name)
        if spec.name in inputs:
            raise InvalidInput(f"{spec.label} is given twice")
        has_pictures = spec.name == signature.picture_input and _has_strings(wire)
        inputs[spec.name] = _decode_value(wire, _FILES if has_pictures else spec.type, spec.label)
    signature.check_inputs(inputs)
    return inputs


def check_depth(depth: int) -> None:
    if depth > MAX_VALUE_DEPTH:
        raise InvalidInput(f"values are nested more than {MAX_VALUE_DEPTH} deep")


def _has_strings(wire: WireValue) -> bool:
    return isinstance(wire, WireTensor) and "string_data" in wire.typed


def _is_raw(wire: WireValue) -> bool:
    if isinstance(wire, WireTensor):
        return wire.raw is not None
    return wire is None or all(map(_is_raw, wire))


def _decode_value(wire: WireValue, declared: ValueType, label: str) -> Value:
    expected = present_type(declared)
    if isinstance(wire, WireTensor) and isinstance(expected, TensorType):
        return decode_tensor(wire, expected, label)
    if isinstance(wire, list) and isinstance(expected, SequenceType):
        return [
            _decode_value(item, expected.item, f"{label}[{index}]")
            for index, item in enumerate(wire)
        ]
    if isinstance(wire, WireMap) and isinstance(expected, MapType):
        return _decode_map(wire, expected, label)
    if wire is None:
        return None
    kind = {WireTensor: "tensor", WireMap: "map", list: "sequence"}[type(wire)]
    hint = ", sent in `values`" if isinstance(expected, SequenceType | MapType) else ""
    raise InvalidInput(f"{label} is a {kind}; expected {declared}{hint}")


def _decode_map(wire: WireMap, declared: MapType, label: str) -> dict[Any, Any]:
    keys = decode_tensor(wire.keys, TensorType(declared.key, (None,)), f"{label} (its keys)")
    values_type = TensorType(declared.item.element, (None,))
    values = decode_tensor(wire.values, values_type, f"{label} (its values)")
    if keys.ndim != 1 or keys.shape != values.shape:
        raise InvalidInput(
            f"{label} has keys of shape {list(keys.shape)} and values of shape "
            f"{list(values.shape)}; expected two vectors of one length"
        )
    entries = dict(zip(keys.tolist(), values.tolist(), strict=True))
    if len(entries) != keys.size:
        raise InvalidInput(f"{label} has a key twice")
    return entries
