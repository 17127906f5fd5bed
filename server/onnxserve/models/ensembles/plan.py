"""Checks that an ensemble's steps fit its members and each other, and says what feeds what."""

import dataclasses
import graphlib
from collections.abc import Sequence
from typing import NamedTuple

from onnxserve.config.model_config import ModelConfig
from onnxserve.config.pipelines import Step, step_label
from onnxserve.core.element_types import STRING
from onnxserve.core.errors import LoadFailed, quoted, quoted_list
from onnxserve.core.signature import InputSpec, OutputSpec, Signature
from onnxserve.core.value_types import TensorType, ValueType, present_type
from onnxserve.models.model import Model

# Steps have their numbers, from 1. These two stand beside them.
REQUEST, REPLY = 0, -1
_MAX_REMEMBERED_ROUTES = 64


class Wire(NamedTuple):
    """How one input of a step, or one output of the ensemble, gets its value."""

    name: str
    source: int
    source_name: str
    # As in Triton: 1 from a model without a batch axis to one with it, and -1 the other way.
    added_axes: int = 0


class Node(NamedTuple):
    wires: Sequence[Wire]
    sources: Sequence[int]
    followers: Sequence[int]
    output_names: Sequence[str]


Route = dict[int, Node]  # What runs for some of the outputs.


class _Tensor(NamedTuple):
    source: int
    spec: InputSpec | OutputSpec
    has_batch_axis: bool


class Plan:
    def __init__(self, declared: Signature, config: ModelConfig, members: Sequence[Model]) -> None:
        """`members` has the model of each step. Raises LoadFailed."""
        self.members = dict(enumerate(members, 1))
        self._steps = dict(enumerate(config.ensemble, 1))
        self.labels = {number: step_label(number, step) for number, step in self._steps.items()}
        self.labels[REQUEST] = "the request"
        is_batched = config.max_batch_size > 0
        self._tensors = {
            name: _Tensor(REQUEST, spec, is_batched) for name, spec in declared.inputs.items()
        }
        for number, step in self._steps.items():
            self._add_outputs(number, step)
        self._wires = {at: self._wires_into(at, step) for at, step in self._steps.items()}
        self._wires[REPLY] = [self._wire_out(it, is_batched) for it in declared.outputs.values()]
        self._refuse_cycles()
        self.stateful = [number for number, each in self.members.items() if each.info.has_state]
        self._routes: dict[tuple[str, ...], Route] = {}
        self.signature = Signature(
            [self._input(spec, config) for spec in declared.inputs.values()],
            [self._output(spec, config) for spec in declared.outputs.values()],
        )

    def route(self, output_names: Sequence[str]) -> Route:
        if (route := self._routes.get(key := tuple(output_names))) is None:
            if len(self._routes) >= _MAX_REMEMBERED_ROUTES:
                self._routes.clear()
            route = self._routes[key] = self._route_to(output_names)
        return route

    def warnings(self) -> list[str]:
        route = self.route(tuple(self.signature.outputs))
        idle = [self.labels[number] for number in self._steps if number not in route]
        unread = [name for name in self.signature.inputs if name not in route[REQUEST].output_names]
        return [
            *(f"{label} never runs, since no output needs it" for label in idle),
            *(f"no step reads the input {quoted(name)}" for name in unread),
        ]

    def _route_to(self, output_names: Sequence[str]) -> Route:
        by_name = {wire.name: wire for wire in self._wires[REPLY]}
        needed = {REQUEST: [], REPLY: [by_name[name] for name in output_names]}
        needed |= {number: self._wires[number] for number in self.stateful}  # None may miss a step.
        waiting = list(needed)
        while waiting:
            for wire in needed[waiting.pop()]:
                if wire.source not in needed:
                    needed[wire.source] = self._wires[wire.source]
                    waiting.append(wire.source)
        sources: dict[int, list[int]] = {
            number: sorted({wire.source for wire in wires}) or [REQUEST]
            for number, wires in needed.items()
        }
        sources[REQUEST], sources[REPLY] = [], sorted({*sources[REPLY], *self.stateful})
        all_wires = [wire for wires in needed.values() for wire in wires]
        return {
            number: Node(
                wires,
                sources[number],
                sorted(other for other in needed if number in sources[other]),
                tuple({wire.source_name: 0 for wire in all_wires if wire.source == number}),
            )
            for number, wires in needed.items()
        }

    def _add_outputs(self, number: int, step: Step) -> None:
        info, label = self.members[number].info, self.labels[number]
        for own_name, name in step.outputs.items():
            if own_name not in (known := info.signature.outputs):
                raise LoadFailed(
                    f"{label} names the output {quoted(own_name)}; "
                    f"that model has {quoted_list(known)}"
                )
            if name in self._tensors:
                other = self.labels[self._tensors[name].source]
                raise LoadFailed(f"{label} gives {quoted(name)}, and so does {other}")
            self._tensors[name] = _Tensor(number, known[own_name], info.config.max_batch_size > 0)

    def _wires_into(self, number: int, step: Step) -> list[Wire]:
        info, label = self.members[number].info, self.labels[number]
        signature, wires = info.signature, dict[str, Wire]()
        for written, name in step.inputs.items():
            if (own_name := signature.find_input(written)) is None:
                raise LoadFailed(
                    f"{label} names the input {quoted(written)}; "
                    f"that model has {quoted_list(signature.inputs)}"
                )
            spec = signature.inputs[own_name]
            if own_name in wires:
                raise LoadFailed(f"{label} is given its {spec.label} twice")
            if (tensor := self._tensors.get(name)) is None:
                raise LoadFailed(
                    f"{label} needs {quoted(name)}, which is no input of the ensemble and no "
                    f"output of a step; those are {quoted_list(self._tensors)}"
                )
            axes = _added_axes(tensor, spec.type, info.config.max_batch_size > 0)
            if own_name == signature.picture_input and _is_strings(tensor.spec.type):
                axes = 0
            if axes is None:
                raise LoadFailed(
                    f"{label} takes {spec.type} for its {spec.label}, and {self._described(name)}"
                )
            wires[own_name] = Wire(own_name, tensor.source, tensor.spec.name, axes)
        has_pictures = any(
            wire.name == signature.picture_input and _is_strings(self._spec_of(wire).type)
            for wire in wires.values()
        )
        missing = [spec.name for spec in signature.required_inputs if spec.name not in wires]
        if missing and not has_pictures:  # A picture's mask is made for it.
            raise LoadFailed(f"{label} is given nothing for {quoted_list(missing)}")
        return list(wires.values())

    def _wire_out(self, spec: OutputSpec, is_batched: bool) -> Wire:
        tensor = self._tensors.get(spec.name)
        if tensor is None or tensor.source == REQUEST:
            raise LoadFailed(f"no step gives its output {quoted(spec.name)}")
        if (axes := _added_axes(tensor, spec.type, is_batched)) is None:
            raise LoadFailed(
                f"its output is declared {spec.type}, and {self._described(spec.name)}"
            )
        return Wire(spec.name, tensor.source, tensor.spec.name, axes)

    def _spec_of(self, wire: Wire) -> InputSpec | OutputSpec:
        if wire.source == REQUEST:
            return self._tensors[wire.source_name].spec
        return self.members[wire.source].info.signature.outputs[wire.source_name]

    def _described(self, name: str) -> str:
        tensor = self._tensors[name]
        return f"{self.labels[tensor.source]} gives {quoted(name)} as {tensor.spec.type}"

    def _refuse_cycles(self) -> None:
        sources = {number: [wire.source for wire in own] for number, own in self._wires.items()}
        try:
            graphlib.TopologicalSorter(sources).prepare()
        except graphlib.CycleError as error:
            cycle = " feeds ".join(self.labels[number] for number in error.args[1])
            raise LoadFailed(f"its steps form a cycle: {cycle}") from None

    def _input(self, spec: InputSpec, config: ModelConfig) -> InputSpec:
        """With what the steps that read it know of it."""
        readers = [
            self.members[number].info.signature.inputs[wire.name]
            for number in self._steps
            for wire in self._wires[number]
            if (wire.source, wire.source_name) == (REQUEST, spec.name)
        ]
        tensor = _tensor_type(spec.type)
        elements = {getattr(_tensor_type(each.type), "element", None) for each in readers}
        if tensor and config.triton_inputs and elements == {STRING}:
            return dataclasses.replace(spec, type=TensorType(STRING, tensor.shape))
        hiding = [each for each in readers if any(fate.hidden_by for fate in each.nan_fates)]
        if decisive := hiding or (readers if len(readers) == 1 else ()):
            return dataclasses.replace(spec, nan_fates=decisive[0].nan_fates)
        return spec

    def _output(self, spec: OutputSpec, config: ModelConfig) -> OutputSpec:
        given = self._tensors[spec.name].spec
        assert isinstance(given, OutputSpec)
        own, theirs = _tensor_type(spec.type), _tensor_type(given.type)
        if own and theirs and config.triton_outputs:  # Triton has one type for text and bytes.
            spec = dataclasses.replace(spec, type=TensorType(theirs.element, own.shape))
        return dataclasses.replace(spec, labels=given.labels, last_operator=given.last_operator)


def _tensor_type(declared: ValueType) -> TensorType | None:
    return tensor if isinstance(tensor := present_type(declared), TensorType) else None


def _is_strings(declared: ValueType) -> bool:
    return (tensor := _tensor_type(declared)) is not None and tensor.element.family == "string"


def _added_axes(tensor: _Tensor, wanted: ValueType, has_batch_axis: bool) -> int | None:
    """None if no value of the tensor could be of the wanted type."""
    given, taken = _tensor_type(tensor.spec.type), _tensor_type(wanted)
    if given is None or taken is None:
        kinds = {present_type(each).kind for each in (tensor.spec.type, wanted)}
        return 0 if len(kinds) == 1 else None
    if given.element.dtype != taken.element.dtype:
        return None
    if given.shape is None or taken.shape is None:
        return 0
    axes = len(taken.shape) - len(given.shape)
    if axes not in (0, has_batch_axis - tensor.has_batch_axis):
        return None
    pairs = list(zip(given.shape[::-1], taken.shape[::-1], strict=False))
    if not axes and tensor.source != REQUEST and given.shape[:1] == (1,):
        del pairs[-1]  # Exporters leave a batch size in their outputs.
    return None if any(type(a) is int and type(b) is int and a != b for a, b in pairs) else axes
