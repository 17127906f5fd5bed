"""Fills the nulls of a JSON request, each of which stands for a missing value.

A request is read without this first. Only one whose reading raises NullElement is read again.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxserve.analysis.made_up_inputs import Categories
from onnxserve.codecs.json_values.number_lists import NumberList, unpacked
from onnxserve.codecs.json_values.tensors import measure
from onnxserve.core import tensors
from onnxserve.core.element_types import STRING, ElementType
from onnxserve.core.errors import InvalidInput, quoted
from onnxserve.core.missing_values import MissingText, NanFate
from onnxserve.core.signature import InputSpec, Signature
from onnxserve.core.tensors import Array
from onnxserve.core.value_types import (
    MapType,
    SequenceType,
    TensorType,
    ValueType,
    present_type,
)

_EXPECTED = {"string": "a string", "bool": "true or false"}


@dataclass(frozen=True, slots=True)
class Gaps:
    """The nulls of one tensor, or one entry of a map, that nothing could be found for."""

    spec: InputSpec
    label: str  # The input's, or that of a member of it.
    shape: Sequence[int]
    places: Array  # Flat indexes, in order.
    is_in_instances: bool

    def rows(self) -> Array:
        return self.places // math.prod(self.shape[1:])

    def only(self, is_kept: Array) -> "Gaps":
        return replace(self, places=self.places[is_kept])

    def of_row(self, row: int) -> "Gaps":
        """As they would be in a request of that row alone."""
        width = math.prod(self.shape[1:])
        start, stop = self.places.searchsorted([row * width, (row + 1) * width])
        places = self.places[start:stop] - row * width
        return replace(self, shape=[1, *self.shape[1:]], places=places)

    def where(self, holds: Callable[[NanFate], bool]) -> "Gaps":
        """Those in the columns whose fate is of some kind."""
        by_column = np.array(list(map(holds, self.spec.nan_fates or [NanFate()])))
        return self.only(by_column[self.places % len(by_column)])

    def name(self, place: int) -> str:
        """As in "instances[2]: feature 'age' (input 'x' at [2][0])"."""
        name = self.label + (f" at {tensors.position(place, self.shape)}" if self.shape else "")
        if features := _features(self.spec, self.shape):
            name = f"feature {quoted(features[place % len(features)])} ({name})"
        row = place // math.prod(self.shape[1:])
        return f"instances[{row}]: {name}" if self.is_in_instances else name


@dataclass(slots=True)
class Nulls:
    """A null takes its feature's default, its input's, the graph's own text for a gap, or NaN."""

    signature: Signature
    categories: Categories
    is_in_instances: bool = False
    gaps: list[Gaps] = field(default_factory=list)  # Those that became NaN.

    def filled(self, item: Any, spec: InputSpec) -> Any:
        """An input's plain JSON, with no null left where an element belongs."""
        if item is None and present_type(spec.type) is not spec.type:
            return None
        default = self.signature.defaults.get(spec.name)
        return self._filled(item, present_type(spec.type), default, spec, spec.label)

    def filled_leaves(
        self, leaves: Sequence[Any], shape: Sequence[int], element: ElementType, spec: InputSpec
    ) -> Sequence[Any]:
        """The same for a tensor that came flat, with its shape beside it."""
        default = self.signature.defaults.get(spec.name)
        return self._filled_tensor(leaves, shape, element, default, spec, spec.label)

    def _filled(
        self, item: Any, declared: ValueType, default: Any, spec: InputSpec, label: str
    ) -> Any:
        if isinstance(declared, TensorType):
            shape, leaves = measure(item, label)
            if type(leaves) is not NumberList and None not in leaves:
                return item
            filled = self._filled_tensor(leaves, shape, declared.element, default, spec, label)
            if isinstance(filled, NumberList):
                return filled.reshaped(shape)
            return _objects(filled).reshape(shape).tolist()
        if isinstance(declared, SequenceType) and type(item) in (list, NumberList):
            tensors.check_sequence_length(len(item), label)
            by_place = dict(enumerate(default)) if type(default) is list else {}
            return [
                self._filled(each, declared.item, by_place.get(at), spec, f"{label}[{at}]")
                for at, each in enumerate(unpacked(item))
            ]
        if isinstance(declared, MapType) and type(item) is dict:
            by_key = {str(key): each for key, each in (default or {}).items()}
            return item | {
                key: self._filled(
                    None, declared.item, by_key.get(key), spec, f"{label} at {quoted(key)}"
                )
                for key, each in item.items()
                if each is None
            }
        return item

    def _filled_tensor(
        self,
        leaves: Sequence[Any],
        shape: Sequence[int],
        element: ElementType,
        default: Any,
        spec: InputSpec,
        label: str,
    ) -> Sequence[Any]:
        whole_shape = _with_last_axis(spec, shape)
        width = whole_shape[-1] if whole_shape[1:] else 1
        by_feature = [self.signature.defaults.get(name) for name in _features(spec, shape)]
        unfilled: list[Array] = []

        def fill(items: Sequence[Any], start: int) -> Any:
            flat = _objects(items)
            places = start + _null_places(flat)

            def put(values: Array) -> Array:
                flat[places - start] = values
                return places[_null_places(values)]

            if by_feature:
                places = put(_objects(by_feature)[places % width])
            if default is not None:
                places = put(_spread(default, whole_shape).flat[places])
            if element is STRING:
                columns, column_of = np.unique(places % width, return_inverse=True)
                texts = [self._missing_text(spec.name, column) for column in columns.tolist()]
                places = put(_objects(texts)[column_of])
            if places.size and element.family != "float":
                gaps = Gaps(spec, label, shape, places, self.is_in_instances)
                raise InvalidInput(
                    f"{gaps.name(int(places[0]))} is null; expected "
                    f"{_EXPECTED.get(element.family, 'an integer')}, since it has no default"
                )
            flat[places - start] = math.nan
            unfilled.append(places)
            return flat.tolist()

        filled: Sequence[Any] = (
            leaves.replaced(fill) if isinstance(leaves, NumberList) else fill(leaves, 0)
        )
        if any(map(len, unfilled)):
            places = np.concatenate(unfilled)
            self.gaps.append(Gaps(spec, label, shape, places, self.is_in_instances))
        return filled

    def _missing_text(self, input_name: str, column: int) -> str | None:
        known = self.categories.get((input_name, column), ())
        return next((str(each) for each in reversed(known) if type(each) is MissingText), None)


def _with_last_axis(spec: InputSpec, shape: Sequence[int]) -> Sequence[int]:
    """Plain JSON may leave out a last axis of size 1."""
    declared = present_type(spec.type)
    sizes = (declared.shape if isinstance(declared, TensorType) else None) or ()
    return [*shape, 1] if sizes[len(shape) :] == (1,) else shape


def _features(spec: InputSpec, shape: Sequence[int]) -> Sequence[str]:
    """None for a tensor of another shape, which the signature is about to refuse."""
    whole_shape = _with_last_axis(spec, shape)
    return spec.features if list(whole_shape[1:]) == [len(spec.features)] else ()


def _spread(default: Any, shape: Sequence[int]) -> Array:
    """A default over a whole tensor. One of another length has nothing for any place of it."""
    own_shape, leaves = measure(default, "a default")
    while own_shape[:1] == [1]:
        del own_shape[0]
    try:
        return np.broadcast_to(_objects(leaves).reshape(own_shape), shape)
    except ValueError:
        return np.broadcast_to(np.array(None), shape)


def _objects(items: Sequence[Any]) -> Array:
    return np.fromiter(items, object, len(items))


def _null_places(items: Array) -> Array:
    return np.flatnonzero([item is None for item in items.tolist()])
