"""The queue of a model with state. For the event loop only.

One step of a sequence has its turn at a time. With its state filled in, it is a request like any
other, and is merged with other sequences' steps where that is safe.
"""

import dataclasses
import functools
import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnxserve.core.errors import (
    InvalidInput,
    ServeError,
    TooLarge,
    deadline_passed,
    quoted,
    without_frames,
)
from onnxserve.core.sequences import SequenceKey, SequenceStep
from onnxserve.core.tensors import Array, Value, size_bytes, total_bytes
from onnxserve.scheduling.admission import no_room
from onnxserve.scheduling.job import Deadline, Job, RunResult
from onnxserve.scheduling.running import Finished
from onnxserve.scheduling.scheduler import Scheduler
from onnxserve.scheduling.sequence_table import HeldState, OpenSequence, SequenceTable
from onnxserve.scheduling.state_layout import StateLayout

_WARM_UP_KEY = (b"", "1")
# Stacking copies states before the queue has admitted them, and a tiny request may have a vast one.
_MAX_STACKED_STATE_BYTES = 64 * 1024


class SequenceScheduler(Scheduler):
    """`bind` comes before any run."""

    def bind(self, layout: StateLayout, sequences: SequenceTable, has_lanes: bool) -> None:
        self.sequences, self._layout = sequences, layout
        self._first_state = functools.lru_cache(maxsize=1)(self._made_first_state)
        self._in_thread, self._on_loop = (
            dataclasses.replace(each, execute=layout.swapping(each.execute, has_lanes))
            for each in (self._in_thread, self._on_loop)
        )

    def add(
        self,
        members: Sequence[Any],
        inputs: Mapping[str, Value],
        stacks: Mapping[str, Array] | None,
        output_names: Sequence[str],
        rows: int,
        deadline: Deadline,
        on_done: Callable[[list[Job]], None],
        is_admitted: bool = False,
        runs_alone: bool = False,
        *,
        sequence_steps: Sequence[SequenceStep] = (),
    ) -> list[Job]:
        layout, now_ns = self._layout, self._clock_ns()
        on_ran = functools.partial(self._on_ran, on_done, output_names)
        names, state_rows = layout.with_state_outputs(output_names), layout.rows_of(inputs)
        turns: list[Any]
        if problem := self._problem(rows, sequence_steps):
            turns = [problem] * len(members)
        else:
            turns = [self._turn(step, state_rows, now_ns) for step in sequence_steps]
        jobs, stop = [], 0
        # Neighbours go on together if they have their turns, and their states are alike.
        for likeness, alike in itertools.groupby(turns, _likeness):
            states = list(alike)
            places = slice(stop, stop := stop + len(states))
            if likeness is None:
                for place, outcome in enumerate(states, places.start):
                    own = inputs if stacks is None else _member_of(stacks, place)
                    job = Job(members[place : place + 1], own, names, rows, 0, deadline, on_ran)
                    job.sequence_steps = sequence_steps[place : place + 1]
                    self._hold_back(job, outcome, is_admitted)
                    jobs.append(job)
                continue
            steps, own_stacks = sequence_steps[places], None
            if stacks is None or len(states) == 1:
                own = inputs if stacks is None else _member_of(stacks, places.start)
                first = layout.filled(own, steps[0], states[0].arrays)
            else:
                own_stacks = {name: stack[places] for name, stack in stacks.items()}
                own_stacks |= layout.stacked(steps, [state.arrays for state in states])
                first = {name: stack[0, ...] for name, stack in own_stacks.items()}
            jobs += super().add(
                *(members[places], first, own_stacks, names, rows, deadline),
                *(on_ran, is_admitted, runs_alone),
                sequence_steps=steps,
            )
        return jobs

    async def run_own(
        self,
        inputs: Mapping[str, Value],
        output_names: Sequence[str],
        timeout_s: float,
        rows: int = 0,
    ) -> RunResult:
        """A probe brings its own states. A warm-up is the first step of a sequence."""
        layout = self._layout
        if inputs.keys() & layout.input_names:
            return await super().run_own(inputs, output_names, timeout_s, rows)
        state = self._first_state(layout.rows_of(inputs))
        whole = layout.filled(inputs, SequenceStep(_WARM_UP_KEY, True, False, 0), state.arrays)
        names = layout.with_state_outputs(output_names)
        result = await super().run_own(whole, names, timeout_s, rows)
        layout.next_states(result.outputs, 1)
        return result._replace(outputs={name: result.outputs[name] for name in output_names})

    def find_sequences(
        self, keys: Sequence[SequenceKey], on_found: Callable[[Sequence[int]], None]
    ) -> None:
        on_found(self.sequences.start_times_ns(keys))

    def note_start_elsewhere(self, key: SequenceKey, at_ns: int) -> None:
        self.sequences.note_start_elsewhere(key, at_ns)

    async def wait_until_idle(self) -> None:
        await super().wait_until_idle()
        if hasattr(self, "sequences"):  # A load may fail before that.
            self.sequences.close()

    def _problem(self, rows: int, steps: Sequence[SequenceStep]) -> ServeError | None:
        name = quoted(self.sequences.model_name)
        if not steps:
            return InvalidInput(f"model {name} keeps state, and this call of it has no sequence")
        if self._layout.takes_one_row and rows > 1:
            return InvalidInput(
                f"inference request to model {name} must specify batch-size 1 due to requirements "
                f"of sequence batcher; it has {rows} rows"
            )
        return None

    def _turn(self, step: SequenceStep, rows: int, now_ns: int) -> HeldState | ServeError | None:
        """The state that it is to run with, or why it is refused, or None if it must wait."""
        if (sequence := self.sequences.open.get(step.key)) and sequence.step:
            return None
        try:
            first = None
            if step.is_start:
                for control in self._layout.controls:
                    control.require_id(step.key[1])
                first = self._first_state(rows)
            sequence = self.sequences.take(step, rows, now_ns)
        except ServeError as error:
            return without_frames(error)
        state = first or sequence.state
        step.join(self._decide, sequence)
        return state

    def _made_first_state(self, rows: int) -> HeldState:
        slots = self._layout.slots
        self.sequences.require_room(sum(slot.first_bytes(rows) for slot in slots))
        return _held([slot.first(rows) for slot in slots])

    def _hold_back(self, job: Job, refusal: ServeError | None, is_admitted: bool) -> None:
        """Without a refusal, it waits for its sequence."""
        job.size_bytes, job.queued_ns = total_bytes(job.inputs), self._clock_ns()
        if not (refusal or is_admitted):
            left_ns = job.deadline.at_ns - job.queued_ns
            room, limit = self._admission.room(job.size_bytes, left_ns, job.queued_ns)
            refusal = None if room else no_room(limit, job.deadline.timeout_s)
        if refusal:
            self._at_end_of_turn(functools.partial(self._settle, [Finished([job], [refusal], 0)]))
            return
        sequence = self.sequences.open[job.sequence_steps[0].key]
        sequence.waiting = sequence.waiting or deque()
        sequence.waiting.append(job)
        self._admit(job)

    def _decide(self, sequence: OpenSequence, _: SequenceStep, counts: bool | None) -> None:
        self.sequences.decide(sequence, counts)
        waiting, sequence.waiting = sequence.waiting, None
        while waiting:
            if (job := waiting.popleft()).on_done is None:
                continue
            (step,), rows = job.sequence_steps, self._layout.rows_of(job.inputs)
            turn = None if step.is_over else self._turn(step, rows, self._clock_ns())
            if isinstance(turn, HeldState):
                self.sequences.open[step.key].waiting = waiting
                job.inputs = self._layout.filled(job.inputs, step, turn.arrays)
                self._enqueue(job)
                return
            # Its owner may add requests when it hears of this, which must not jump the line.
            refusal = turn or deadline_passed(job.deadline.timeout_s)
            self._at_end_of_turn(functools.partial(self._refuse, job, refusal))

    def _on_ran(
        self, on_done: Callable[[list[Job]], None], output_names: Sequence[str], jobs: list[Job]
    ) -> None:
        for job in jobs:
            if isinstance(result := job.outcome, RunResult):
                try:
                    self._set_aside(job.sequence_steps, result.outputs)
                except ServeError as error:
                    # Several members are tried again alone, unless they are all said to lack room.
                    job.outcome = without_frames(error) if job.count == 1 else TooLarge(error)
                else:
                    outputs = {name: result.outputs[name] for name in output_names}
                    numbers = self.sequences.numbers_of(job.sequence_steps)
                    job.outcome = RunResult(outputs, result.started_ns, result.run_ns, numbers)
        on_done(jobs)

    def _set_aside(self, steps: Sequence[SequenceStep], outputs: Mapping[str, Value]) -> None:
        sequences, states = self.sequences, self._layout.next_states(outputs, len(steps))
        _, shapes, own_bytes = _held(states[0])
        has_text = any(array.dtype.hasobject for array in states[0])
        for step, arrays in zip(steps, states, strict=True):
            sequence = sequences.open.get(step.key)
            if sequence and sequence.step is step:  # Unless it was undone while it ran.
                state = _held(arrays) if has_text else HeldState(arrays, shapes, own_bytes)
                sequences.set_aside(sequence, state)


def _held(arrays: Sequence[Array]) -> HeldState:
    return HeldState(arrays, [array.shape for array in arrays], sum(map(size_bytes, arrays)))


def _likeness(turn: object) -> object:
    """Equal for states that may be stacked, and None for a step that has no turn."""
    if type(turn) is not HeldState:
        return None
    return turn.shapes if turn.size_bytes <= _MAX_STACKED_STATE_BYTES else object()


def _member_of(stacks: Mapping[str, Array], place: int) -> dict[str, Value]:
    """A slice may be unaligned, which changes how the runtime rounds."""
    return {name: stack[place, ...].copy() for name, stack in stacks.items()}
