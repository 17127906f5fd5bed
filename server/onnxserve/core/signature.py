"""A model's inputs and outputs, and the check of a request against them."""

from collections.abc import Callable, Iterable, KeysView, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np

from onnxserve.core.batch_axis import BatchAxis, could_be_second
from onnxserve.core.errors import InvalidInput, printable, quoted, quoted_list
from onnxserve.core.missing_values import NanFate
from onnxserve.core.names import as_skl2onnx_spells
from onnxserve.core.tensors import Value
from onnxserve.core.value_types import (
    Dimension,
    TensorType,
    ValueType,
    check_value,
)


@dataclass(frozen=True, slots=True)
class InputSpec:
    name: str
    type: ValueType
    optional: bool = False  # An ONNX optional, an overridable initializer, or it has a default.
    features: tuple[str, ...] = ()  # The names of its columns.
    nan_fates: tuple[NanFate, ...] = ()  # By column, or one for them all.
    label: str = field(init=False)  # How messages name it.

    def __post_init__(self) -> None:
        object.__setattr__(self, "label", f"input {quoted(self.name)}")


@dataclass(frozen=True, slots=True)
class OutputSpec:
    name: str
    type: ValueType
    labels: tuple[str | int, ...] = ()  # The class of each column.
    # If the file gives a map per row, its keys. The output is served as [rows, keys].
    zipmap_keys: tuple[str | int, ...] = ()
    last_operator: str = ""  # The one that computes its values, past those that only move them.

    @property
    def from_zipmap(self) -> bool:
        return bool(self.zipmap_keys)


class Signature:
    def __init__(
        self,
        inputs: Iterable[InputSpec],
        outputs: Iterable[OutputSpec],
        aliases: Mapping[str, str] | None = None,
        defaults: Mapping[str, Any] | None = None,
        picture_input: str = "",
    ) -> None:
        self.picture_input = picture_input  # It also takes encoded pictures, as a tensor of BYTES.
        self.aliases = aliases or {}
        self._spelt_out_inputs = {
            name
            for alias, name in self.aliases.items()
            if alias != name == as_skl2onnx_spells(alias)
        }
        self.defaults = defaults or {}  # As plain JSON, by input or feature.
        self.inputs = {spec.name: spec for spec in inputs}
        self.outputs = {spec.name: spec for spec in outputs}
        self.required_inputs = [spec for spec in self.inputs.values() if not spec.optional]
        self.features = {name: spec for spec in self.inputs.values() for name in spec.features}
        batch_axis = BatchAxis(spec.type for spec in self.inputs.values())
        self.batched_inputs = _batched(self.inputs, batch_axis)
        self.doubtfully_batched_inputs = [
            name for name in self.batched_inputs if could_be_second(self.inputs[name].type)
        ]
        self.batched_outputs = _batched(self.outputs, batch_axis)
        self._all_output_names = tuple(self.outputs)
        self._usual = {
            spec.name: _usual_tensor(spec.type.element.dtype, spec.type.shape)
            for spec in self.inputs.values()
            if isinstance(spec.type, TensorType) and spec.type.shape is not None
        }
        # Whether the values of several requests can lie in one array, on either side of a run.
        types = [spec.type for spec in self.inputs.values()]
        types += [spec.type for spec in self.outputs.values()]
        self.can_stack = all(type(each) is TensorType and each.element.in_numpy for each in types)

    def __reduce__(self) -> tuple[Any, ...]:
        specs = list(self.inputs.values()), list(self.outputs.values())
        return Signature, (*specs, self.aliases, self.defaults, self.picture_input)

    def lines(self) -> list[str]:
        """For a person to read: one aligned line for each input and output."""
        rows = [
            ("input ", spec.name, f"{spec.type}{', optional' if spec.optional else ''}")
            for spec in self.inputs.values()
        ]
        for spec in self.outputs.values():
            classes = f", classes {quoted_list([str(each) for each in spec.labels])}"
            rows.append(("output", spec.name, f"{spec.type}{classes if spec.labels else ''}"))
        width = max((len(printable(name)) for _, name, _ in rows), default=0)
        return [f"{role}  {printable(name):{width}}  {text}" for role, name, text in rows]

    def input(self, name: str) -> InputSpec:
        """By its own name or any other that it answers to."""
        spec = self.inputs.get(name) or self.inputs.get(self.find_input(name) or name)
        if spec is None:
            features = f", and its features {quoted_list(self.features)}" if self.features else ""
            raise InvalidInput(
                f"unknown input {quoted(name)}; "
                f"the model's inputs are {quoted_list(self.inputs)}{features}"
            )
        return spec

    def find_input(self, name: str) -> str | None:
        """The model's own name for an input: this one, an alias's, or skl2onnx's spelling of it."""
        if name in self.inputs or name in self.aliases:
            return self.aliases.get(name, name)
        mangled = as_skl2onnx_spells(name)
        # Where two columns mangle alike it numbers the second, and nothing tells which is which.
        if mangled not in self.inputs or f"{mangled}1" in self.inputs:
            return None
        # An alias that mangles to it is the column's true name, so `spend (€)` is not `spend ($)`.
        return None if mangled in self._spelt_out_inputs else mangled

    def row_count(self, inputs: Mapping[str, Value]) -> int:
        """The examples in a request: the most that any batched input has, or else 1."""
        rows = -1
        for name in self.batched_inputs:
            if (shape := getattr(inputs.get(name), "shape", None)) and shape[0] > rows:
                rows = shape[0]
        return 1 if rows < 0 else rows

    def has_pictures(self, inputs: Mapping[str, Any]) -> bool:
        given = inputs.get(self.picture_input)
        return type(given) is np.ndarray and given.dtype.hasobject

    def check_inputs(self, inputs: Mapping[str, Any]) -> None:
        """Those with encoded pictures are checked once these have been decoded."""
        if self.picture_input and self.has_pictures(inputs):
            return
        for name, value in inputs.items():
            if (usual := self._usual.get(name)) and type(value) is np.ndarray:
                dtype, rank, fixed_axes, fixed_sizes = usual
                shape = value.shape
                if value.dtype == dtype and len(shape) == rank and fixed_axes(shape) == fixed_sizes:
                    continue
            spec = self.input(name)
            check_value(value, spec.type, spec.label)
        if len(inputs) == len(self.inputs):
            return
        for spec in self.required_inputs:
            if spec.name not in inputs:
                missing = [each.name for each in self.required_inputs if each.name not in inputs]
                also = f"; also missing: {quoted_list(missing[1:])}" if missing[1:] else ""
                raise InvalidInput(f"{spec.label} is missing; expected {spec.type}{also}")

    def select_outputs(self, names: Sequence[str]) -> Sequence[str]:
        """The outputs to compute: exactly `names`, or all of them where it is empty."""
        if not names:
            return self._all_output_names
        seen = set()
        for name in names:
            if name not in self.outputs:
                raise InvalidInput(
                    f"unknown output {quoted(name)}; "
                    f"the model's outputs are {quoted_list(self.outputs)}"
                )
            if name in seen:
                raise InvalidInput(f"output {quoted(name)} is asked for twice")
            seen.add(name)
        return names


def _usual_tensor(
    dtype: np.dtype[Any], shape: tuple[Dimension, ...]
) -> tuple[np.dtype[Any], int, Callable[[Any], object], object]:
    """Its type and rank, what picks the fixed sizes out of a shape, and those sizes."""
    axes = [axis for axis, size in enumerate(shape) if type(size) is int]
    fixed_axes: Callable[[Any], object] = itemgetter(*axes) if axes else len
    return dtype, len(shape), fixed_axes, fixed_axes(shape)


def _batched(specs: Mapping[str, InputSpec | OutputSpec], batch_axis: BatchAxis) -> KeysView[str]:
    """The names, in order, of the values whose axis 0 is the batch axis."""
    return {name: None for name, spec in specs.items() if batch_axis.leads(spec.type)}.keys()
