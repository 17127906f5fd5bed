"""Turns objects keyed by input, alias or feature name into one column for each input."""

from typing import Any

from onnxserve.core.errors import InvalidInput, quoted, quoted_list
from onnxserve.core.signature import InputSpec, Signature
from onnxserve.core.tensors import MAX_RANK
from onnxserve.core.value_types import OptionalType, TensorType, innermost_type
from onnxserve.dialects.shared.json_text import shown
from onnxserve.dialects.shared.number_lists import unpacked

_ABSENT = object()


def rows_to_columns(instances: list[Any], signature: Signature) -> dict[str, list[Any]]:
    """Each input's values, in the order of the instances."""
    columns: dict[str, list[Any]] = {}
    for index, instance in enumerate(instances):
        if type(instance) is not dict:
            raise InvalidInput(
                f"instances[{index}] is {shown(instance)}; expected an object, like the first"
            )
        for name, item in by_input(instance, signature, f"instances[{index}]").items():
            if name not in columns:
                columns[name] = [_ABSENT] * len(instances)
            columns[name][index] = item
    filled = {
        name: _filled(column, signature.inputs[name], signature) for name, column in columns.items()
    }
    return {name: column for name, column in filled.items() if column}


def by_input(keyed: dict[str, Any], signature: Signature, where: str) -> dict[str, Any]:
    """With each input under its own name. Features become one list, in the model's order."""
    if keyed.keys() <= signature.inputs.keys():
        return keyed
    named = []
    for key, item in keyed.items():
        if key not in signature.features or key in signature.inputs:
            named.append((signature.input(key), item))
    for spec in signature.inputs.values():
        if any(feature in keyed for feature in spec.features):
            named.append(
                (
                    spec,
                    FeatureList(_feature(keyed, each, signature, where) for each in spec.features),
                )
            )
    items: dict[str, Any] = {}
    for spec, item in named:
        if spec.name in items:
            raise InvalidInput(f"{spec.label} is given twice in {where}, under different names")
        items[spec.name] = item
    return items


class FeatureList(list[Any]):
    """One input's features. In the column form each is a column, so they need transposing."""


def _feature(keyed: dict[str, Any], name: str, signature: Signature, where: str) -> Any:
    item = keyed.get(name, signature.defaults.get(name, _ABSENT))
    if item is _ABSENT:
        features = signature.features[name].features
        raise InvalidInput(
            f"feature {quoted(name)} is missing from {where}; expected {quoted_list(features)}"
        )
    return unpacked(item)


def _filled(column: list[Any], spec: InputSpec, signature: Signature) -> list[Any]:
    """With the input's default in its gaps. Empty if no instance has the input after all."""
    has_default, tensor = spec.name in signature.defaults, innermost_type(spec.type)
    is_float = isinstance(tensor, TensorType) and tensor.element.family == "float"
    # For a float that is not optional, null is NaN: so a missing number reaches an imputer.
    null_is_absent = isinstance(spec.type, OptionalType) or (has_default and not is_float)
    gaps = [
        at for at, item in enumerate(column) if item is _ABSENT or (item is None and null_is_absent)
    ]
    if len(gaps) == len(column):
        return []
    if gaps and not has_default:
        raise InvalidInput(f"{spec.label} is missing from instances[{gaps[0]}]")
    if gaps:
        example = unpacked(column[min(set(range(len(column))).difference(gaps))])
        default = _shaped_like(signature.defaults[spec.name], example)
        for index in gaps:
            column[index] = default
    return [list(item) if type(item) is FeatureList else item for item in column]


def _shaped_like(default: Any, example: Any, depth: int = 0) -> Any:
    """Repeats a default that is a single value, so that it stacks with the others."""
    while type(default) is list and len(default) == 1:
        default = default[0]
    if type(default) is list or not isinstance(example, list) or not example or depth > MAX_RANK:
        return default
    return [_shaped_like(default, example[0], depth + 1)] * len(example)
