"""Reads the row form (`instances`) and the column form (`inputs`) against a signature."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnxserve.analysis.made_up_inputs import Categories
from onnxserve.codecs.json_values.elements import NullElement, unquoted
from onnxserve.codecs.json_values.nulls import Gaps, Nulls
from onnxserve.codecs.json_values.number_lists import NumberList, unpacked
from onnxserve.codecs.json_values.parsing import shown
from onnxserve.codecs.json_values.tensors import (
    holds_files,
    is_base64_object,
    read_leaves,
    read_nested,
    stacked,
)
from onnxserve.codecs.plain_json.keyed_rows import (
    FeatureList,
    by_input,
    rows_to_columns,
    with_defaults,
)
from onnxserve.codecs.plain_json.options import read_options
from onnxserve.core.element_types import BYTES, STRING
from onnxserve.core.errors import InvalidInput, quoted, quoted_list
from onnxserve.core.signature import InputSpec, Signature
from onnxserve.core.tensors import Array, Value, check_sequence_length, element_count
from onnxserve.core.value_types import (
    MapType,
    OptionalType,
    SequenceType,
    TensorType,
    ValueType,
    present_type,
)

USE_COLUMN_FORM = 'use the column form, {"inputs": {NAME: VALUE, ...}}'


class UnknownForm(InvalidInput):
    """The body has neither of the two forms."""


@dataclass(slots=True)
class PlainRequest:
    inputs: dict[str, Value]
    instance_count: int | None  # None for the column form.
    output_filter: list[str]
    gaps: Sequence[Gaps] = ()  # The nulls that became NaN.


def read_request(
    document: Any, signature: Signature, categories: Categories | None = None
) -> PlainRequest:
    try:
        return _read_request(document, signature, None)
    except NullElement:
        nulls = Nulls(signature, categories or {}, "instances" in document)
    request = _read_request(document, signature, nulls)
    request.gaps = nulls.gaps
    return request


def _read_request(document: Any, signature: Signature, nulls: Nulls | None) -> PlainRequest:
    if type(document) is not dict or not ("instances" in document or "inputs" in document):
        raise UnknownForm('the body must be an object with "instances" or "inputs"')
    output_filter = read_options(document, signature) if len(document) > 1 else []
    if "instances" not in document:
        return PlainRequest(
            _read_columns(document["inputs"], signature, nulls), None, output_filter
        )
    if "inputs" in document:
        raise InvalidInput('the body has both "instances" and "inputs"; send one of them')
    instances = document["instances"]
    if type(instances) is NumberList and instances.is_numbers:
        spec = _only_input(signature, "each instance")
        if spec.name in signature.batched_inputs:
            inputs = {spec.name: read_value(instances, spec.type, spec.label)}
            return PlainRequest(inputs, instances.shape[0], output_filter)
    if type(instances) not in (list, NumberList) or not instances:
        found = "empty" if instances == [] else shown(instances)
        raise InvalidInput(
            f'"instances" is {found}; expected a list with one item for each example'
        )
    return PlainRequest(_read_rows(instances, signature, nulls), len(instances), output_filter)


def column_items(columns: Any, signature: Signature) -> dict[str, Any]:
    """Takes an object of whole values by input name, or the value alone of a model's only input."""
    if not is_keyed_by_input(columns, signature):
        return {_only_input(signature, '"inputs"').name: columns}
    return {
        name: _feature_rows(item, signature.inputs[name]) if type(item) is FeatureList else item
        for name, item in by_input(columns, signature, '"inputs"').items()
    }


def _read_columns(columns: Any, signature: Signature, nulls: Nulls | None) -> dict[str, Value]:
    inputs: dict[str, Value] = {}
    for name, item in column_items(columns, signature).items():
        spec = signature.inputs[name]
        if item is None and spec.optional and not isinstance(spec.type, OptionalType):
            continue  # It takes the config's default, or the graph's own.
        if name == signature.picture_input and holds_files(item):
            inputs[name] = read_nested(item, BYTES, spec.label)
            continue
        inputs[name] = read_value(
            nulls.filled(item, spec) if nulls else item, spec.type, spec.label
        )
    return inputs


def _feature_rows(columns: FeatureList, spec: InputSpec) -> list[Any]:
    """A feature that is a single value, as a default is, holds for every row."""
    lengths = {len(column) for column in columns if type(column) is list} or {1}
    if len(lengths) > 1:
        raise InvalidInput(
            f"the features of {spec.label} have different lengths: {sorted(lengths)}"
        )
    (length,) = lengths
    whole = (column if type(column) is list else [column] * length for column in columns)
    return list(map(list, zip(*whole, strict=True)))


def read_value(item: Any, declared: ValueType, label: str) -> Value:
    if isinstance(declared, TensorType):
        return _with_implied_axes(read_nested(item, declared.element, label), declared, label)
    if isinstance(declared, OptionalType):
        return None if item is None else read_value(item, declared.item, label)
    item = unpacked(item)
    if isinstance(declared, SequenceType) and type(item) is list:
        check_sequence_length(len(item), label)
        return [_read_member(each, declared.item, f"{label}[{at}]") for at, each in enumerate(item)]
    if isinstance(declared, MapType) and type(item) is dict:
        return _read_map(item, declared, label)
    raise InvalidInput(f"{label} is {shown(item)}; expected {declared}")


def _read_member(item: Any, declared: ValueType, label: str) -> Value:
    """A sequence's members are not held to the declared shape, so it implies nothing."""
    if isinstance(declared, TensorType):
        return read_nested(item, declared.element, label)
    return read_value(item, declared, label)


def _read_rows(instances: list[Any], signature: Signature, nulls: Nulls | None) -> dict[str, Value]:
    if is_keyed_by_input(instances[0], signature):
        columns = rows_to_columns(instances, signature)
    else:
        spec = _only_input(signature, "each instance")
        if spec.name in signature.defaults and None in instances:
            instances = with_defaults(instances, spec, signature)
        columns = {spec.name: instances}
    inputs: dict[str, Value] = {}
    for name, column in columns.items():
        spec = signature.inputs[name]
        if isinstance(spec.type, OptionalType) and None in column:
            if any(item is not None for item in column):
                raise InvalidInput(f"{spec.label} is missing from instances[{column.index(None)}]")
            inputs[name] = None
        elif name == signature.picture_input and holds_files(column):
            inputs[name] = read_nested(column, BYTES, spec.label)
        elif name in signature.batched_inputs:
            is_tensor = isinstance(present_type(spec.type), TensorType)
            rows = stacked(column) if is_tensor else column
            rows = nulls.filled(rows, spec) if nulls else rows
            inputs[name] = read_value(rows, spec.type, spec.label)
        elif isinstance(spec.type, MapType):
            if len(column) > 1:
                raise InvalidInput(f"{spec.label} is one map, so send one instance in each request")
            entries = nulls.filled(column[0], spec) if nulls else column[0]
            inputs[name] = read_value(entries, spec.type, spec.label)
        else:
            raise InvalidInput(
                f'"instances" are stacked on axis 0, but that is not the batch axis of '
                f"{spec.label}, which is {spec.type}; {USE_COLUMN_FORM}"
            )
    return inputs


def is_keyed_by_input(item: Any, signature: Signature) -> bool:
    if type(item) is not dict:
        return False
    required = signature.required_inputs
    if len(required) == 1 and isinstance(present_type(required[0].type), MapType):
        return type(item.get(required[0].name)) is dict
    return not is_base64_object(item) or "b64" in signature.inputs


def _only_input(signature: Signature, what: str) -> InputSpec:
    candidates = signature.required_inputs or list(signature.inputs.values())
    if len(candidates) > 1 and signature.picture_input:  # A picture's mask is made for it.
        return signature.inputs[signature.picture_input]
    if len(candidates) != 1:
        raise InvalidInput(
            f"{what} must be an object keyed by input name; "
            f"the model's inputs are {quoted_list(signature.inputs)}"
        )
    return candidates[0]


def _with_implied_axes(array: Array, declared: TensorType, label: str) -> Array:
    """Adds what nesting need not or cannot show: a last axis of 1, or those after an empty one."""
    if declared.shape is None or array.ndim >= len(declared.shape):
        return array
    missing = declared.shape[array.ndim :]
    if array.size and missing != (1,):
        return array
    shape = [*array.shape, *(size if isinstance(size, int) else 0 for size in missing)]
    element_count(shape, label)
    return array.reshape(shape)


def _read_map(entries: dict[str, Any], declared: MapType, label: str) -> dict[Any, Any]:
    texts = list(entries)
    spelled = texts if declared.key is STRING else list(map(unquoted, texts))
    keys = read_leaves(spelled, declared.key, [len(texts)], f"the keys of {label}").tolist()
    if len(set(keys)) < len(keys):
        raise InvalidInput(f"{label} has a key twice")
    element = declared.item.element
    return {
        key: read_leaves([entries[text]], element, [], f"{label} at {quoted(text)}").item()
        for key, text in zip(keys, texts, strict=True)
    }
