"""A model's inputs and outputs, and the check of a request against them."""

from collections.abc import Iterable, KeysView, Mapping, Sequence
from dataclasses import dataclass, field

from onnxserve.core.batch_axis import has_batch_axis, leading_axis_names
from onnxserve.core.element_types import FLOAT32, INT64, STRING
from onnxserve.core.errors import InvalidInput, printable, quoted, quoted_list
from onnxserve.core.tensors import Value
from onnxserve.core.value_types import MapType, SequenceType, TensorType, ValueType, check_value


@dataclass(frozen=True, slots=True)
class InputSpec:
    name: str
    type: ValueType
    optional: bool = False  # An ONNX optional, or an initializer that callers may override.
    label: str = field(init=False)  # How messages name it.

    def __post_init__(self) -> None:
        object.__setattr__(self, "label", f"input {quoted(self.name)}")


@dataclass(frozen=True, slots=True)
class OutputSpec:
    name: str
    type: ValueType
    labels: tuple[str | int, ...] = ()  # The class of each column.
    from_zipmap: bool = False  # The graph gives a map per row; it is served as [rows, labels].

    @property
    def graph_type(self) -> ValueType:
        """The type that the graph itself produces."""
        if not self.from_zipmap:
            return self.type
        key = STRING if isinstance(self.labels[0], str) else INT64
        return SequenceType(MapType(key, TensorType(FLOAT32, None)))


class Signature:
    def __init__(self, inputs: Iterable[InputSpec], outputs: Iterable[OutputSpec]) -> None:
        self.inputs = {spec.name: spec for spec in inputs}
        self.outputs = {spec.name: spec for spec in outputs}
        self.required_inputs = [spec for spec in self.inputs.values() if not spec.optional]
        leading = leading_axis_names(spec.type for spec in self.inputs.values())
        self.batched_inputs = _batched(self.inputs, leading)
        self.batched_outputs = _batched(self.outputs, leading)
        self._all_output_names = tuple(self.outputs)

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
        try:
            return self.inputs[name]
        except KeyError:
            raise InvalidInput(
                f"unknown input {quoted(name)}; the model's inputs are {quoted_list(self.inputs)}"
            ) from None

    def row_count(self, inputs: Mapping[str, Value]) -> int:
        """The examples in a request: axis 0 of its first batched input, or else 1."""
        for name in self.batched_inputs:
            if shape := getattr(inputs.get(name), "shape", None):
                return int(shape[0])
        return 1

    def check_inputs(self, inputs: Mapping[str, Value]) -> None:
        for name, value in inputs.items():
            spec = self.input(name)
            check_value(value, spec.type, spec.label)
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


def _batched(specs: Mapping[str, InputSpec | OutputSpec], leading: set[str]) -> KeysView[str]:
    """The names, in order, of the values whose axis 0 is the batch axis."""
    return {name: None for name, spec in specs.items() if has_batch_axis(spec.type, leading)}.keys()
