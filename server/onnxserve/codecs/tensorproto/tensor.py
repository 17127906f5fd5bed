"""The rules of one TensorProto, whether it came as protobuf or as JSON."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxserve.codecs.json_values.tensors import check_nesting
from onnxserve.codecs.typed_fields import narrowed
from onnxserve.core import tensors
from onnxserve.core.element_types import (
    BOOL,
    BY_DTYPE,
    BY_NAME,
    BY_NUMBER,
    STRING,
    UNRUNNABLE_TYPES,
    ElementType,
)
from onnxserve.core.errors import InvalidInput
from onnxserve.core.tensors import Array
from onnxserve.core.value_types import TensorType

# The type of each typed field's own entries.
FIELD_ELEMENTS = {
    "float_data": BY_NAME["float32"],
    "int32_data": BY_NAME["int32"],
    "string_data": STRING,
    "int64_data": BY_NAME["int64"],
    "double_data": BY_NAME["float64"],
    "uint64_data": BY_NAME["uint64"],
}


@dataclass(slots=True)
class WireTensor:
    """A TensorProto as sent. Nothing in it has been checked or converted yet."""

    dims: Sequence[int]
    data_type: int  # 0 where it was left out.
    raw: bytes | memoryview | None
    typed: dict[str, Sequence[Any]]  # The typed fields that have entries.
    is_external: bool
    has_segment: bool
    # Turns a typed field's entries into a flat array of the field's own element type.
    read_entries: Callable[[Sequence[Any], ElementType, str], Array]
    nesting: Sequence[int] = ()  # The shape of nested JSON lists.


def decode_tensor(wire: WireTensor, declared: TensorType, label: str) -> Array:
    """Every size is checked against the data that came before anything is allocated."""
    if wire.is_external:
        raise InvalidInput(f"{label} refers to external data, which a request cannot use")
    if wire.has_segment:
        raise InvalidInput(f"{label} is a segment; send the whole tensor")
    element = declared.element
    if wire.data_type and wire.data_type != element.number:
        declared.require_element(_element_type(wire.data_type, label), label)
    if wire.raw is None:
        return _decode_typed(wire, declared, label)
    if element.family == "string":
        raise InvalidInput(f"{label} is a string tensor, which cannot have raw data")
    if wire.typed:
        raise InvalidInput(f"{label} has both raw_data and {min(wire.typed)}; send one of them")
    shape = wire.dims or _only_shape(
        declared, _counts_in_bytes(len(wire.raw), element, label), label
    )
    return tensors.from_raw(wire.raw, element, shape, label)


def typed_entries(array: Array) -> tuple[str, Array]:
    """The typed field that ONNX assigns to this tensor, and its entries as a flat array."""
    element = BY_DTYPE[array.dtype]
    flat = array.ravel() if element.in_numpy else tensors.pack(array)
    if flat.dtype == np.float16:
        flat = flat.view(np.uint16)
    return element.typed_field, flat.astype(FIELD_ELEMENTS[element.typed_field].dtype, copy=False)


def _element_type(number: int, label: str) -> ElementType:
    if number in UNRUNNABLE_TYPES:
        name = UNRUNNABLE_TYPES[number]
        raise InvalidInput(f"{label} has type {name}, which onnxruntime does not support")
    if number not in BY_NUMBER:
        raise InvalidInput(f"{label} has the unknown data type {number}")
    return BY_NUMBER[number]


def _decode_typed(wire: WireTensor, declared: TensorType, label: str) -> Array:
    element = declared.element
    field = element.typed_field
    for other in wire.typed:
        if other != field:
            places = field if element.family == "string" else f"{field} or raw_data"
            if element.family == "float" and field == "int32_data":
                places = f"raw_data, or in {field} as their bit patterns"
            raise InvalidInput(f"{label} has {other}; {element.name} values belong in {places}")
    entries = wire.typed.get(field, ())
    is_packed = 0 < element.bits < 8
    shape = wire.dims
    if not shape:
        if not entries:
            raise InvalidInput(f"{label} has no dims, and nothing in {field} or raw_data")
        counts = _counts_in_bytes(len(entries), element, label) if is_packed else [len(entries)]
        shape = _implied_shape(declared, counts, () if is_packed else wire.nesting, label)
    count = tensors.element_count(shape, label)
    needed = element.raw_size_bytes(count) if is_packed else count
    if len(entries) != needed:
        raise InvalidInput(
            f"{label} has {len(entries)} values in {field}; {element.name} of shape {list(shape)} "
            f"needs {needed}" + (" packed bytes" if is_packed else "")
        )
    if wire.dims and not is_packed:
        check_nesting(wire.nesting, shape, label)
    flat = wire.read_entries(
        entries, element if element.family == "string" else FIELD_ELEMENTS[field], label
    )
    if flat.dtype != element.dtype:
        flat = _from_wider_entries(flat, element, count, label)
    return flat.reshape(shape)


def _from_wider_entries(entries: Array, element: ElementType, count: int, label: str) -> Array:
    if element is BOOL:
        return entries.astype(np.bool_)
    if element.in_numpy and element.family != "float":
        return narrowed(entries, element.dtype, element.integer_range, label, element.name)
    patterns = BY_NAME["uint16" if element.bits == 16 else "uint8"]
    what = f"the {'packed bytes' if element.bits < 8 else 'bit patterns'} of {element.name}"
    stored = narrowed(entries, patterns.dtype, patterns.integer_range, label, what)
    return tensors.unpack(stored, element, count)


def _counts_in_bytes(size_bytes: int, element: ElementType, label: str) -> Sequence[int]:
    """Each element count that takes exactly this many bytes; packing allows several."""
    most = size_bytes * 8 // element.bits
    candidates = range(max(most - 3, 0), most + 1)
    counts = [count for count in candidates if element.raw_size_bytes(count) == size_bytes]
    if not counts:
        raise InvalidInput(
            f"{label} has {size_bytes} bytes of raw data, "
            f"which is not a whole number of {element.name} values"
        )
    return counts


def _implied_shape(
    declared: TensorType, counts: Sequence[int], nesting: Sequence[int], label: str
) -> Sequence[int]:
    """Nested lists state a shape. Regrouping them would turn a transposed batch into nonsense."""
    if len(nesting) > 1 and (declared.shape is None or len(nesting) == len(declared.shape)):
        return nesting
    shape = _only_shape(declared, counts, label)
    if len(nesting) > 1 and [n for n in nesting if n != 1] != [n for n in shape if n != 1]:
        raise InvalidInput(
            f"{label} is nested as {list(nesting)}; expected {declared.shape_text()}"
        )
    return shape


def _only_shape(declared: TensorType, counts: Sequence[int], label: str) -> Sequence[int]:
    """The shape of a tensor without dims, where its declaration and size leave one choice."""
    if declared.shape is None:
        if 1 in counts:
            return ()  # As in ONNX itself, where no dims means a scalar.
        raise InvalidInput(f"{label} needs dims, since the model does not declare its rank")
    fixed = [size for size in declared.shape if isinstance(size, int)]
    fixed_count, variable_axes = math.prod(fixed), len(declared.shape) - len(fixed)
    if not variable_axes and fixed_count in counts:
        return fixed
    fitting = [count for count in counts if (count % fixed_count if fixed_count else count) == 0]
    problem = f"{label} has no dims, and {counts[-1]} values"
    if not variable_axes or not fitting:
        raise InvalidInput(f"{problem} do not fit the model's {declared.shape_text()}")
    if len(fitting) > 1 or not fixed_count or (variable_axes > 1 and fitting[0] != fixed_count):
        raise InvalidInput(f"{problem} fit {declared.shape_text()} in several ways; give dims")
    variable_size = fitting[0] // fixed_count
    return [size if isinstance(size, int) else variable_size for size in declared.shape]
