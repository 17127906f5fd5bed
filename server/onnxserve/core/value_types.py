"""The types that a model declares for its values, and whether a value is of one."""

from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np

from onnxserve.core.element_types import BY_DTYPE, FLOAT32, ElementType
from onnxserve.core.errors import InvalidInput, printable
from onnxserve.core.tensors import Value

# A fixed size, or a variable one with or without a name. Names bind nothing: exporters reuse them.
Dimension: TypeAlias = int | str | None


@dataclass(frozen=True, slots=True)
class TensorType:
    kind: ClassVar[str] = "tensor"
    element: ElementType
    shape: tuple[Dimension, ...] | None  # None is unknown rank; () is a scalar.

    def __str__(self) -> str:
        return self.element.name + self.shape_text()

    def shape_text(self) -> str:
        if self.shape is None:
            return "[...]"
        sizes = ("?" if size is None else printable(str(size)) for size in self.shape)
        return f"[{', '.join(sizes)}]"

    def admits(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        if len(shape) != len(self.shape):
            return False
        for size, declared in zip(shape, self.shape, strict=True):
            if size != declared and type(declared) is int:
                return False
        return True

    def require_element(self, element: ElementType, label: str) -> None:
        if element is not self.element:
            raise InvalidInput(f"{label} has type {element.name}; expected {self.element.name}")


@dataclass(frozen=True, slots=True)
class SequenceType:
    kind: ClassVar[str] = "sequence"
    item: "ValueType"

    def __str__(self) -> str:
        return f"sequence<{self.item}>"


@dataclass(frozen=True, slots=True)
class MapType:
    kind: ClassVar[str] = "map"
    key: ElementType
    item: TensorType

    def __str__(self) -> str:
        return f"map<{self.key.name}, {self.item.element.name}>"


@dataclass(frozen=True, slots=True)
class OptionalType:
    kind: ClassVar[str] = "optional"
    item: "ValueType"

    def __str__(self) -> str:
        return f"optional<{self.item}>"


@dataclass(frozen=True, slots=True)
class UnsupportedType:
    """A sparse or opaque value. The model still serves requests that do not involve it."""

    kind: ClassVar[str] = "unsupported"
    description: str

    def __str__(self) -> str:
        return self.description


ValueType: TypeAlias = TensorType | SequenceType | MapType | OptionalType | UnsupportedType


def present_type(declared: ValueType) -> ValueType:
    """The type of a value that is there: an optional's content, or the type itself."""
    return declared.item if isinstance(declared, OptionalType) else declared


def innermost_type(declared: ValueType) -> TensorType | UnsupportedType:
    while not isinstance(declared, TensorType | UnsupportedType):
        declared = declared.item
    return declared


def check_value(value: Value, declared: ValueType, label: str) -> None:
    """Raises InvalidInput unless onnxruntime can take `value` as it is for this type."""
    if isinstance(declared, TensorType) and isinstance(value, np.ndarray):
        if value.dtype != declared.element.dtype:
            declared.require_element(BY_DTYPE[value.dtype], label)
        if not declared.admits(value.shape):
            raise InvalidInput(
                f"{label} has shape {list(value.shape)}; expected {declared.shape_text()}"
            )
    elif isinstance(declared, OptionalType):
        if value is not None:
            check_value(value, declared.item, label)
    elif isinstance(declared, SequenceType) and isinstance(value, list):
        _check_sequence(value, declared, label)
    elif isinstance(declared, MapType) and isinstance(value, dict):
        if declared.item.element is not FLOAT32:
            raise InvalidInput(f"{label} is a {declared}, and onnxruntime takes only float32 maps")
        if not value:
            raise InvalidInput(f"{label} is an empty map, which onnxruntime does not take")
    else:
        raise InvalidInput(f"{label} is {describe_value(value)}; expected {declared}")


def _check_sequence(items: list[Value], declared: SequenceType, label: str) -> None:
    item_type = declared.item
    if isinstance(item_type, TensorType):
        if not item_type.element.in_numpy:
            raise InvalidInput(f"{label} is a {declared}, which onnxruntime does not take")
        # Members differ in shape whatever the model declares, and onnxruntime lets them.
        item_type = TensorType(item_type.element, None)
    for index, item in enumerate(items):
        check_value(item, item_type, f"{label}[{index}]")


def describe_value(value: Value) -> str:
    if isinstance(value, np.ndarray):
        return f"{BY_DTYPE[value.dtype].name}{list(value.shape)}"
    if value is None:
        return "absent"
    return f"a {'sequence' if isinstance(value, list) else 'map'} of {len(value)}"
