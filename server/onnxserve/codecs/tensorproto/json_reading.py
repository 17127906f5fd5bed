"""Reads a PredictRequest from parsed JSON, by protobuf's mapping and a little more leniently."""

import re
from collections.abc import Sequence
from typing import Any

from onnxserve.codecs.json_values.elements import (
    flatten,
    read_base64,
    read_floats,
    read_integers,
    read_shape,
    unquoted,
)
from onnxserve.codecs.json_values.number_lists import NumberList, unpacked
from onnxserve.codecs.json_values.parsing import expect, shown
from onnxserve.codecs.json_values.tensors import measure
from onnxserve.codecs.stray_keys import KnownKeys, spelt
from onnxserve.codecs.tensorproto.request import WireMap, WireRequest, WireValue, check_depth
from onnxserve.codecs.tensorproto.tensor import FIELD_ELEMENTS, WireTensor
from onnxserve.core import tensors
from onnxserve.core.element_types import BY_NAME, UNRUNNABLE_TYPES, ElementType
from onnxserve.core.errors import InvalidInput, quoted
from onnxserve.core.tensors import Array


def json_name(field: str) -> str:
    return re.sub("_(.)", lambda match: match[1].upper(), field)


def _spellings(*fields: str) -> dict[str, str]:
    return {spelling: field for field in fields for spelling in (field, json_name(field))}


TYPE_AND_DATA_KEYS = _spellings("data_type", "raw_data", *FIELD_ELEMENTS)
_TENSOR_KEYS = TYPE_AND_DATA_KEYS | _spellings("dims", "segment", "external_data", "data_location")
REQUEST_KEYS = _spellings("inputs", "values", "output_filter", "model_name", "model_version")
_VALUE_KEYS = _spellings("tensor", "sequence", "map")
_KNOWN_IN_REQUEST = KnownKeys(
    REQUEST_KEYS,
    spelt("inputs") | spelt("values") | spelt("outputFilter", "outputs", "output_names"),
)
_KNOWN_IN_TENSOR = KnownKeys(
    _TENSOR_KEYS | _spellings("name", "doc_string", "metadata_props"),
    spelt("dims", "shape", "dimensions") | spelt("dataType", "dtype", "elem_type"),
)
_TYPE_NUMBERS = (
    {name: element.number for name, element in BY_NAME.items()}
    | {name: number for number, name in UNRUNNABLE_TYPES.items()}
    | {"undefined": 0}
)


def read_request(document: Any) -> WireRequest:
    fields = _known_fields(document, REQUEST_KEYS, "the request")
    _KNOWN_IN_REQUEST.strays(document, "the request")
    inputs: list[tuple[str, WireValue]] = [
        (name, _read_tensor(tensor, f"input {quoted(name)}"))
        for name, tensor in expect(fields.get("inputs", {}), dict, "inputs").items()
    ]
    for name, value in expect(fields.get("values", {}), dict, "values").items():
        inputs.append((name, _read_value(value, f"input {quoted(name)}", 1)))
    names = _as_list(fields.get("output_filter", []))
    output_filter = [expect(name, str, "an entry of outputFilter") for name in names]
    return WireRequest(inputs, output_filter, *read_model_choice(document))


def read_model_choice(document: dict[str, Any]) -> tuple[str, str]:
    fields = _known_fields(document, REQUEST_KEYS, "the request")
    version = fields.get("model_version", "")
    return (
        expect(fields.get("model_name", ""), str, "modelName"),
        str(version) if type(version) is int else expect(version, str, "modelVersion"),
    )


def _known_fields(item: Any, keys: dict[str, str], label: str) -> dict[str, Any]:
    """The members by their field names. As in protobuf, null means left out."""
    fields = {}
    for key, value in expect(item, dict, label).items():
        if value is not None and (field := keys.get(key)):
            if field in fields:
                raise InvalidInput(f"{label} has {field} in both spellings")
            fields[field] = value
    return fields


def _as_list(item: Any) -> list[Any]:
    item = unpacked(item)
    return item if type(item) is list else [item]


def _read_value(item: Any, label: str, depth: int) -> WireValue:
    check_depth(depth)
    if item is None:
        return None
    fields = _known_fields(item, _VALUE_KEYS, label)
    # A bare tensor or a misspelt key would otherwise pass for an absent optional.
    if len(fields) > 1 or (not fields and item.keys() - _VALUE_KEYS.keys()):
        raise InvalidInput(f'{label} must have one of the keys "tensor", "sequence" and "map"')
    if "tensor" in fields:
        return _read_tensor(fields["tensor"], label)
    if "sequence" in fields:
        sequence = expect(fields["sequence"], dict, f"the sequence of {label}")
        if sequence and "values" not in sequence:
            raise InvalidInput(f'the sequence of {label} must have its members under "values"')
        items = expect(sequence.get("values") or [], list, f"the values of {label}")
        tensors.check_sequence_length(len(items), label)
        return [
            _read_value(each, f"{label}[{index}]", depth + 1) for index, each in enumerate(items)
        ]
    if "map" in fields:
        parts = expect(fields["map"], dict, f"the map of {label}")
        keys, values = (
            _read_tensor(parts.get(part, {}), f"{label} (its {part})")
            for part in ("keys", "values")
        )
        return WireMap(keys, values)
    return None


def _read_tensor(item: Any, label: str) -> WireTensor:
    fields = _known_fields(item, _TENSOR_KEYS, label)
    # Where the shape or the type is left to the model, an unknown key may have been meant for it.
    for key in _KNOWN_IN_TENSOR.strays(item, label):
        if not fields.keys() >= {"dims", "data_type"}:
            raise InvalidInput(
                f"{label} has the unknown key {quoted(key)}; a tensor has dims, dataType, and "
                "rawData or a typed field such as floatData"
            )
    raw = (
        read_base64(fields["raw_data"], f"the rawData of {label}") if "raw_data" in fields else None
    )
    typed: dict[str, Sequence[Any]] = {}
    dims = read_shape(_as_list(fields.get("dims", [])), "dims", label)
    nesting: list[int] = []
    for field, value in fields.items():
        if field not in FIELD_ELEMENTS:
            continue
        if entries := flatten(value if type(value) is NumberList else _as_list(value), label):
            typed[field] = entries
            if entries is not value:
                nesting = measure(value, label)[0]
    return WireTensor(
        dims,
        _read_data_type(fields.get("data_type", 0), label),
        raw,
        typed,
        fields.get("data_location", 0) not in (0, "DEFAULT") or bool(fields.get("external_data")),
        "segment" in fields,
        read_entries,
        nesting,
    )


def _read_data_type(item: Any, label: str) -> int:
    number = _TYPE_NUMBERS.get(item.lower(), unquoted(item)) if isinstance(item, str) else item
    if type(number) in (int, float) and abs(number) < 2**31 and number == int(number):
        return int(number)
    raise InvalidInput(
        f"the dataType of {label} is {shown(item)}; "
        'expected an ONNX type number, or a name such as "FLOAT" or "int64"'
    )


def read_entries(entries: Sequence[Any], element: ElementType, label: str) -> Array:
    def locate(index: int) -> str:
        return f"element {index} of {label}"

    if element.family == "string":
        texts = (read_base64(entry, locate(index)) for index, entry in enumerate(entries))
        return tensors.from_byte_strings(texts, element, label)
    if type(entries) is NumberList:
        entries = entries.replaced(lambda items, _: list(map(unquoted, items)))
    elif str in set(map(type, entries)):
        entries = list(map(unquoted, entries))
    if element.family == "float":
        return read_floats(entries, element, locate)
    return read_integers(entries, element, locate)
