"""A program's inputs as a request's body, which is a copy that no later change can reach.

The model is not known yet, so a list may turn out to be a tensor or a sequence. The body is a
pickle of Python's own types, which is safe since it never leaves the process.
"""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxserve.core.element_types import BY_DTYPE, BY_NUMBER, BYTES, STRING, ElementType
from onnxserve.core.errors import InvalidInput, ModelFailed, quoted
from onnxserve.core.tensors import MAX_RANK, Array, Value, as_strings
from onnxserve.core.value_types import MapType, SequenceType, TensorType, ValueType, present_type
from onnxserve.models.python.values import tensor_of, with_element

# Its element type's number, its shape, and whether it came as Python's own numbers.
Layout = tuple[int, tuple[int, ...], bool]
# A tensor is its layout and its bytes or strings. Otherwise it is a list of these, a map, or None.
Packed = tuple[Layout, Any] | list[Any] | dict[Any, float] | None


def pack(inputs: Mapping[str, object], output_names: Sequence[str]) -> bytes:
    """Raises InvalidInput."""
    packed = {}
    for name, value in inputs.items():
        if not isinstance(name, str):
            raise InvalidInput(f"the name of an input is {type(name).__name__}; expected text")
        packed[name] = _packed(value, f"input {quoted(name)}", 0)
    return pickle.dumps((packed, tuple(output_names)), pickle.HIGHEST_PROTOCOL)


def unpack(packed: Packed, declared: ValueType, label: str) -> Value:
    """As the declared type where that changes no value. Raises InvalidInput."""
    declared = present_type(declared)
    if packed is None:
        return None
    if isinstance(packed, dict):
        key_type = str if isinstance(declared, MapType) and declared.key is STRING else int
        if isinstance(declared, MapType) and {key_type} < {key_type, *map(type, packed)}:
            raise InvalidInput(f"{label} has a key of another type; expected {declared}")
        return packed
    if isinstance(declared, SequenceType):
        items = enumerate(packed if isinstance(packed, list) else _rows(packed, label))
        return [unpack(item, declared.item, f"{label}[{at}]") for at, item in items]
    if not isinstance(declared, TensorType):
        raise InvalidInput(f"{label} is an array or a list; expected {declared}")
    if isinstance(packed, tuple):
        return tensor(*packed, declared.element, label)
    rows: list[Any] = [unpack(item, declared, f"{label}[{at}]") for at, item in enumerate(packed)]
    if not all(isinstance(row, np.ndarray) and row.shape == rows[0].shape for row in rows):
        raise InvalidInput(f"{label} is ragged, or is no array; expected {declared}")
    return np.stack(rows)


def tensor(layout: Layout, content: Any, element: ElementType, label: str) -> Array:
    """Raises InvalidInput."""
    array, is_plain = _as_given(layout, content), layout[2]
    if array.dtype.hasobject and element in (STRING, BYTES):
        return as_strings(array, element, label)
    try:
        return with_element(array, is_plain, element, label)
    except ModelFailed as error:
        advice = "" if is_plain else "; no array is cast for you, so use its astype()"
        raise InvalidInput(f"{error}{advice}") from None


def _as_given(layout: Layout, content: Any) -> Array:
    number, shape, _ = layout
    if number == STRING.number:
        return np.array(content, object).reshape(shape)
    return np.ndarray(shape, BY_NUMBER[number].dtype, content)


def _rows(packed: tuple[Layout, Any], label: str) -> list[Packed]:
    number, shape, is_plain = packed[0]
    if not shape or not (is_plain or number == STRING.number):
        raise InvalidInput(f"{label} is one array; expected a list of them")
    array = _as_given(*packed)
    return [_packed_tensor(array[at, ...], is_plain) for at in range(len(array))]


def _packed(value: object, label: str, depth: int) -> Packed:
    if value is None:
        return None
    if isinstance(value, Mapping):
        return _packed_map(value, label)
    if hasattr(type(value), "columns"):  # numpy would take them as they stand, without their names.
        raise InvalidInput(
            f"{label} is a {type(value).__name__}, whose columns are not matched by name; put them "
            "in the model's order, as in frame[names].to_numpy()"
        )
    if depth > MAX_RANK:
        raise InvalidInput(f"{label} is nested more than {MAX_RANK} deep")
    first = value[0] if isinstance(value, list | tuple) and value else None
    # Stacking a list of arrays would cast them to one type.
    if not isinstance(first, np.ndarray | Mapping):
        try:
            return _packed_tensor(*tensor_of(value, label))
        except ModelFailed as error:
            if not isinstance(first, list | tuple):  # Otherwise it may be a sequence.
                raise InvalidInput(str(error)) from None
    assert isinstance(value, list | tuple)
    return [_packed(item, f"{label}[{at}]", depth + 1) for at, item in enumerate(value)]


def _packed_tensor(array: Array, is_plain: bool) -> Packed:
    content = array.ravel().tolist() if array.dtype.hasobject else array.tobytes()
    return (BY_DTYPE[array.dtype].number, array.shape, is_plain), content


def _packed_map(items: Mapping[Any, Any], label: str) -> Packed:
    keys, values = (
        [each.item() if isinstance(each, np.generic) else each for each in part]
        for part in (items.keys(), items.values())
    )
    if not ({str, int}.issuperset(map(type, keys)) and {int, float}.issuperset(map(type, values))):
        raise InvalidInput(f"{label} is a map, so it must lead from text or integers to numbers")
    return dict(zip(keys, map(float, values), strict=True))
