"""The inputs that the server fills in for each step of a sequence, and where they come from. Pure.

Requests are merged along axis 0. So a state whose batch axis is another is held, queued and merged
with those two axes swapped, and is swapped back only for the run.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from onnxserve.config.state_config import END, SEQUENCE_ID, START
from onnxserve.core.errors import InvalidInput, quoted
from onnxserve.core.sequences import SequenceStep
from onnxserve.core.tensors import Array, Value
from onnxserve.core.value_types import TensorType

Item = TypeVar("Item")

_ID_DIGITS = 20


class StateSlot(NamedTuple):
    input: str
    output: str
    type: TensorType  # The input's, as it is held.
    first_shape: tuple[int | None, ...]  # As it is held. None stands for the request's rows.
    first_values: Array | None  # Without them, zeros.
    swapped_axis: int  # With axis 0. It is 0 where there is nothing to swap.
    is_returned: bool

    def first(self, rows: int) -> Array:
        if self.first_values is not None:
            return self.first_values
        shape, dtype = self._first_sizes(rows), self.type.element.dtype
        return np.full(shape, "", dtype) if dtype.hasobject else np.zeros(shape, dtype)

    def first_bytes(self, rows: int) -> int:
        return math.prod(self._first_sizes(rows)) * self.type.element.dtype.itemsize

    def _first_sizes(self, rows: int) -> list[int]:
        return [rows if size is None else size for size in self.first_shape]


class Control(NamedTuple):
    input: str
    kind: str
    dtype: np.dtype[Any]
    rank: int
    false_and_true: Sequence[float]

    def stack(self, steps: Sequence[SequenceStep]) -> Array:
        """Its value for each step, along a new axis 0."""
        values: list[Any]
        if self.kind == SEQUENCE_ID:
            values = [step.key[1] if self.dtype.hasobject else int(step.key[1]) for step in steps]
        else:
            flag = {START: "is_start", END: "is_end"}.get(self.kind)
            values = [self.false_and_true[getattr(step, flag) if flag else 1] for step in steps]
        return np.array(values, self.dtype).reshape(len(steps), *[1] * self.rank)

    def require_id(self, text: str) -> None:
        if self.kind != SEQUENCE_ID or self.dtype.hasobject:
            return
        most = np.iinfo(self.dtype).max
        # `007` is another sequence than `7`, which the model could not tell.
        is_number = text.isascii() and text.isdigit() and len(text) <= _ID_DIGITS
        if not (is_number and str(int(text)) == text and int(text) <= most):
            raise InvalidInput(
                f"the sequence id is {quoted(text)}; the model takes it as its input "
                f"{quoted(self.input)}, so it must be a whole number up to {most}"
            )


@dataclass(frozen=True, slots=True)
class StateLayout:
    slots: Sequence[StateSlot]
    controls: Sequence[Control]
    # The callers' input, and its axis, that says how many rows a state has; if any state asks.
    rows_from: tuple[str, int] | None
    takes_one_row: bool  # As in Triton, under a `max_batch_size`.

    @property
    def input_names(self) -> list[str]:
        return [each.input for each in self.slots] + [each.input for each in self.controls]

    @property
    def swapped_inputs(self) -> dict[str, int]:
        return {slot.input: slot.swapped_axis for slot in self.slots if slot.swapped_axis}

    @property
    def swapped_outputs(self) -> dict[str, int]:
        return {slot.output: slot.swapped_axis for slot in self.slots if slot.swapped_axis}

    def rows_of(self, inputs: Mapping[str, Value]) -> int:
        if self.rows_from is None:
            return 1
        return int(cast(Array, inputs[self.rows_from[0]]).shape[self.rows_from[1]])

    def with_state_outputs(self, output_names: Sequence[str]) -> Sequence[str]:
        return tuple(dict.fromkeys([*output_names, *(slot.output for slot in self.slots)]))

    def filled(
        self, inputs: Mapping[str, Value], step: SequenceStep, state: Sequence[Array]
    ) -> dict[str, Value]:
        whole = dict(inputs)
        whole.update(zip([slot.input for slot in self.slots], state, strict=True))
        whole.update((each.input, each.stack([step])[0, ...]) for each in self.controls)
        return whole

    def stacked(
        self, steps: Sequence[SequenceStep], states: Sequence[Sequence[Array]]
    ) -> dict[str, Array]:
        """For steps whose states have the same shapes."""
        stacks = {each.input: each.stack(steps) for each in self.controls}
        for slot, arrays in zip(self.slots, zip(*states, strict=True), strict=True):
            flat = np.concatenate(arrays, axis=None)
            stacks[slot.input] = flat.reshape(len(steps), *arrays[0].shape)
        return stacks

    def next_states(self, outputs: Mapping[str, Value], count: int) -> list[tuple[Array, ...]]:
        """For each member of a job. They are copies, so that none keeps a whole batch alive."""
        columns = []
        for slot in self.slots:
            whole = cast(Array, outputs[slot.output])
            parts = (
                [whole]
                if count == 1
                else whole.reshape(count, len(whole) // count, *whole.shape[1:])
            )
            if not slot.type.admits(parts[0].shape):
                shape = list(swapped(parts[0], slot.swapped_axis).shape)
                raise InvalidInput(
                    f"output {quoted(slot.output)} has shape {shape}, which the state "
                    f"{quoted(slot.input)} cannot take at the next step"
                )
            columns.append([part.copy() for part in parts])
        return list(zip(*columns, strict=True)) if columns else [()] * count

    def swapping(
        self, execute: Callable[..., dict[str, Value]], inputs_are_lent: bool
    ) -> Callable[..., dict[str, Value]]:
        """A `Runner.execute`. A lane knows the buffer that it lent only by its own dict."""
        swapped_inputs, swapped_outputs = self.swapped_inputs, self.swapped_outputs

        def run(call: Callable[..., Any], held: Mapping[str, Any], *rest: Any) -> dict[str, Value]:
            inputs = dict(held)
            for name in held if inputs_are_lent else swapped_inputs:
                if isinstance(held[name], np.ndarray):
                    inputs[name] = swapped(held[name], swapped_inputs.get(name, 0)).copy()
            outputs = execute(call, inputs, *rest)
            for name in swapped_outputs.keys() & outputs.keys():
                outputs[name] = swapped(cast(Array, outputs[name]), swapped_outputs[name])
            return outputs

        return run if swapped_inputs else execute


def swapped(array: Array, axis: int) -> Array:
    """One of too low a rank is left for whoever checks its shape."""
    return array.swapaxes(0, axis) if 0 < axis < array.ndim else array


def swapped_sizes(shape: Iterable[Item], axis: int) -> tuple[Item, ...]:
    sizes = list(shape)
    if 0 < axis < len(sizes):
        sizes[0], sizes[axis] = sizes[axis], sizes[0]
    return tuple(sizes)
