"""Fits a config's states and controls to a graph, and says what callers then see of it."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from onnxserve.config.model_config import NO_TASK, ModelConfig
from onnxserve.config.state_config import BATCH, State, TritonControl, TritonState
from onnxserve.core.batch_axis import state_batch_axis
from onnxserve.core.errors import InvalidInput, LoadFailed, printable, quoted, quoted_list
from onnxserve.core.signature import InputSpec, OutputSpec, Signature
from onnxserve.core.tensors import Array
from onnxserve.core.value_types import TensorType
from onnxserve.models.triton_warm_up import tensor_from_raw
from onnxserve.scheduling.state_layout import (
    Control,
    StateLayout,
    StateSlot,
    swapped,
    swapped_sizes,
)

Spec = TypeVar("Spec", InputSpec, OutputSpec)


class GraphWithState(NamedTuple):
    layout: StateLayout
    for_callers: Signature  # Without what the server fills in, or keeps to itself.
    as_held: Signature  # The whole graph's, with each state's batch axis first.


def read_state(graph: Signature, config: ModelConfig) -> GraphWithState:
    """Raises LoadFailed."""
    triton = config.triton_sequences
    states: dict[str, State | TritonState] = {**(triton.states if triton else {}), **config.state}
    given_controls = triton.controls if triton else {}
    _require_plain_config(config, [*states, *given_controls])
    types = {name: _tensor(graph.inputs, name, "input") for name in (*states, *given_controls)}
    sent = Signature([spec for name, spec in graph.inputs.items() if name not in types], ())
    fed_outputs = [state.output for state in states.values()]
    has_other_outputs = bool(graph.outputs.keys() - fed_outputs)
    slots = []
    for name, state in states.items():
        _require_feedable(name, types[name], state.output, graph)
        is_returned = state.output in config.triton_outputs or not has_other_outputs
        is_returned |= isinstance(state, State) and state.returned
        # An output that goes two ways keeps its own axes.
        may_swap = not is_returned and fed_outputs.count(state.output) == 1
        slots.append(_slot(name, state, types[name], sent, config, is_returned, may_swap))
    controls = [_control(name, each, types[name], config) for name, each in given_controls.items()]
    layout = StateLayout(slots, controls, _rows_from(slots, sent), bool(config.max_batch_size))
    hidden = set(fed_outputs) - {slot.output for slot in slots if slot.is_returned}
    shown = [spec for name, spec in graph.outputs.items() if name not in hidden]
    # A state that has an initializer is still filled in for every run.
    whole = [
        dataclasses.replace(spec, optional=False) if name in types else spec
        for name, spec in graph.inputs.items()
    ]
    as_held = Signature(
        _as_held(whole, layout.swapped_inputs),
        _as_held(graph.outputs.values(), layout.swapped_outputs),
    )
    return GraphWithState(layout, Signature(sent.inputs.values(), shown), as_held)


def _require_plain_config(config: ModelConfig, filled: Iterable[str]) -> None:
    if config.task not in (None, NO_TASK):
        raise LoadFailed(f"it has state, and the task {config.task} cannot keep any")
    if config.batching.pad:
        raise LoadFailed("it has state, which the padding of batching.pad would reach")
    for name in filled:
        if name in config.triton_inputs:
            raise LoadFailed(
                f"config.pbtxt lists {quoted(name)} as an input, and the server fills that in; "
                "take it out of `input`"
            )


def _tensor(specs: Mapping[str, InputSpec | OutputSpec], name: str, side: str) -> TensorType:
    if name not in specs:
        known = quoted_list(specs)
        raise LoadFailed(f"its state names the {side} {quoted(name)}; the model has {known}")
    if not isinstance(declared := specs[name].type, TensorType):
        raise LoadFailed(f"{side} {quoted(name)} is a {declared}, and only tensors carry state")
    return declared


def _require_feedable(name: str, taken: TensorType, output: str, graph: Signature) -> None:
    given = _tensor(graph.outputs, output, "output")
    fits = taken.element is given.element
    if fits and taken.shape is not None and given.shape is not None:
        # Exporters leave a batch size of 1 in an output's shape, so that one says nothing.
        fits = len(taken.shape) == len(given.shape) and all(
            ours == theirs or theirs == 1 or not (type(ours) is type(theirs) is int)
            for ours, theirs in zip(taken.shape, given.shape, strict=True)
        )
    if not fits:
        raise LoadFailed(
            f"output {quoted(output)} is {given}, and cannot feed the state {quoted(name)}, "
            f"which is {taken}"
        )


def _slot(
    name: str,
    state: State | TritonState,
    declared: TensorType,
    sent: Signature,
    config: ModelConfig,
    is_returned: bool,
    may_swap: bool,
) -> StateSlot:
    label, values = f"the state {quoted(name)}", None
    axis = state_batch_axis(declared, [spec.type for spec in sent.required_inputs])
    shape: list[int | None]
    if isinstance(state, TritonState):
        shape, values = _triton_start(state, declared, config, label)
        axis = 0 if config.max_batch_size else axis
    elif state.shape is not None:
        shape = [size if isinstance(size, int) else None for size in state.shape]
        axis = shape.index(None) if None in shape else axis
    else:
        shape = [size if isinstance(size, int) else None for size in declared.shape or ()]
        unknown = [at for at, size in enumerate(shape) if size is None and at != axis]
        if unknown or declared.shape is None:
            raise LoadFailed(
                f"{label} is {declared}, which does not say how large it is at the start of a "
                f"sequence; write `{printable(name)}: {{output: {printable(state.output)}, shape: "
                f"[...]}}`, with `{BATCH}` for the batch axis and 0 for one that begins empty"
            )
    if not declared.admits(tuple(1 if size is None else size for size in shape)):
        shown = [BATCH if size is None else size for size in shape]
        raise LoadFailed(
            f"{label} would begin with the shape {shown}, and the graph has {declared}"
        )
    axis = axis if axis and may_swap else 0
    held = TensorType(declared.element, declared.shape and swapped_sizes(declared.shape, axis))
    values = None if values is None else swapped(values, axis).copy()
    return StateSlot(
        name, state.output, held, swapped_sizes(shape, axis), values, axis, is_returned
    )


def _triton_start(
    state: TritonState, declared: TensorType, config: ModelConfig, label: str
) -> tuple[list[int | None], Array | None]:
    """As in Triton, a size that is left open is 1 at first."""
    if state.element_name not in ("", declared.element.name):
        raise LoadFailed(
            f"config.pbtxt gives {label} the type {state.element_name}, and the graph has "
            f"{declared.element.name}"
        )
    dims = state.dims if state.initial_dims is None else state.initial_dims
    shape = [1] * (config.max_batch_size > 0) + [1 if size < 0 else size for size in dims]
    # Triton has no scalars, so its configs give one the dims [1].
    if declared.shape is not None and len(declared.shape) == len(shape) - 1 and dims == (1,):
        shape.pop()
    if state.initial_data is None:
        return [*shape], None
    try:
        where = f"the data_file of {label}"
        return [*shape], tensor_from_raw(state.initial_data, declared.element, tuple(shape), where)
    except InvalidInput as error:
        raise LoadFailed(str(error)) from None


def _control(
    name: str, control: TritonControl, declared: TensorType, config: ModelConfig
) -> Control:
    rank = 1 + (config.max_batch_size > 0) if declared.shape is None else len(declared.shape)
    if declared.element.name != control.element_name or not declared.admits((1,) * rank):
        raise LoadFailed(
            f"the control_input {quoted(name)} is one {control.element_name}, and the graph has "
            f"{declared}"
        )
    dtype, pair = declared.element.dtype, control.false_and_true
    if dtype.kind == "i" and not all(math.fabs(each) <= np.iinfo(dtype).max for each in pair):
        raise LoadFailed(f"the control_input {quoted(name)} has values that are no {dtype.name}")
    return Control(name, control.kind, dtype, rank, pair)


def _rows_from(slots: Iterable[StateSlot], sent: Signature) -> tuple[str, int] | None:
    """The axis that has the name of the states' batch axis, or else the callers' batch axis."""
    asking = [slot for slot in slots if None in slot.first_shape]
    if not asking:
        return None
    names = {
        (slot.type.shape or [None])[slot.first_shape.index(None)]
        for slot in asking
        if slot.type.shape
    }
    shapes = {
        spec.name: spec.type.shape
        for spec in sent.required_inputs
        if isinstance(spec.type, TensorType) and spec.type.shape
    }
    for name, shape in shapes.items():
        for axis, size in enumerate(shape):
            if isinstance(size, str) and size != "?" and size in names:
                return name, axis
    return next(((name, 0) for name in shapes if name in sent.batched_inputs), None)


def _as_held(specs: Iterable[Spec], axes: Mapping[str, int]) -> list[Spec]:
    held = []
    for spec in specs:
        if spec.name in axes and isinstance(spec.type, TensorType) and spec.type.shape:
            shape = swapped_sizes(spec.type.shape, axes[spec.name])
            held.append(dataclasses.replace(spec, type=TensorType(spec.type.element, shape)))
        else:
            held.append(spec)
    return held
