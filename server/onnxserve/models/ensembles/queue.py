"""Takes requests through an ensemble's steps. For the event loop only.

Requests that came as a group stay one for as long as each step answers them together, in alike
shapes. No member waits for another, and no step runs again for another member's fault.

Sets of members are integers, with a bit for each place.
"""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from onnxserve.config.model_config import ModelConfig
from onnxserve.core.errors import InvalidInput, ModelFailed, ServeError, Unavailable, quoted
from onnxserve.core.sequences import SequenceStep
from onnxserve.core.tensors import Array, Stack, Value, as_strings, first_of, total_bytes
from onnxserve.core.value_types import TensorType, check_value
from onnxserve.models.calls import Call, Calling, Piece, named_error
from onnxserve.models.ensembles.plan import REPLY, REQUEST, Plan
from onnxserve.scheduling.admission import no_room
from onnxserve.scheduling.job import Deadline, Job, RunResult
from onnxserve.telemetry.statistics import ModelStatistics

_DIALECT = "ensemble"


class EnsembleQueue:
    """A `Queue`. Nothing waits in it: requests wait in the queues of its members."""

    after_pause = None

    def __init__(self, plan: Plan, calling: Calling, config: ModelConfig, max_bytes: int) -> None:
        self.plan, self.calling = plan, calling
        self.statistics = ModelStatistics()
        self.slot_count = max(each.scheduler.slot_count for each in plan.members.values())
        # Triton's configs are often wrong about an output's dims, and Triton lets them be.
        self.checked_outputs = () if config.triton_outputs else plan.signature.outputs
        self.free_count = config.queue.max_requests + self.slot_count
        self._max_waiting = config.queue.max_requests
        self.free_bytes = config.queue.max_bytes or max_bytes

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
        *,
        sequence_steps: Sequence[SequenceStep] = (),
    ) -> list[Job]:
        given: Mapping[str, Stack] = stacks or {
            name: value[None] if type(value) is np.ndarray else [value]
            for name, value in inputs.items()
        }
        size_bytes = total_bytes(given) // len(members)
        passage = _Passage(members, {}, output_names, rows, size_bytes, deadline, on_done)
        passage.sequence_steps = sequence_steps
        passage.begin(self, given, is_admitted)
        return [passage]

    def leave(self, job: Job, place: int) -> None:
        cast(_Passage, job).close(place, place + 1, has_left=True)

    def check_room(self, deadline: Deadline, may_be_brief: bool = False) -> None:
        """A later step takes whatever reaches it, so its want of room must refuse requests here."""
        if self.free_count <= 0 or self.free_bytes <= 0:
            limit = "queue.max_requests" if self.free_count <= 0 else "queue.max_bytes"
            raise no_room(limit, deadline.timeout_s)
        for number, member in self.plan.members.items():
            try:
                member.scheduler.check_room(deadline, may_be_brief)
            except Unavailable as error:
                raise named_error(self.plan.labels[number], error) from None

    def depth(self) -> int:
        return 0

    def is_crowded(self) -> bool:
        """Whether one more request would have to wait for a member, as far as this worker sees."""
        queues = (member.scheduler for member in self.plan.members.values())
        return self.free_count <= self._max_waiting or any(
            each.is_crowded() if isinstance(each, EnsembleQueue) else each.depth()
            for each in queues
        )


class _Passage(Job):
    """One group's way through the steps."""

    __slots__ = ("_calls", "_done", "_open", "_origin", "_pieces", "_queue", "_route", "_started")

    def begin(self, queue: EnsembleQueue, stacks: Mapping[str, Stack], is_admitted: bool) -> None:
        self._queue, self._route = queue, queue.plan.route(self.output_names)
        self._origin = queue.calling.origin_of(self.members, self.sequence_steps)
        self._open, self.queued_ns = (1 << self.count) - 1, time.monotonic_ns()
        self._started, self._done = dict.fromkeys(self._route, 0), dict.fromkeys(self._route, 0)
        # For each step and place, the piece of the step's outputs that has that member's.
        self._pieces: dict[int, list[Any]] = {at: [None] * self.count for at in self._route}
        self._calls: list[Call] = []
        queue.free_count -= self.count
        queue.free_bytes -= self.size_bytes * self.count
        self._keep(REQUEST, (0, self.count, stacks))
        self._go_on(REQUEST, [], is_admitted)

    def close(self, start: int, stop: int, has_left: bool = False) -> None:
        if not (closed := self._open & (1 << stop) - (1 << start)):
            return
        self._open ^= closed
        self._queue.free_count += closed.bit_count()
        self._queue.free_bytes += closed.bit_count() * self.size_bytes
        for call in self._calls if has_left else ():
            call.leave(start)
        if not self._open:
            self._origin.lineup.release()
            self._calls, self._pieces, self.on_done = [], {}, None

    def _on_pieces(self, number: int, pieces: list[Piece]) -> None:
        on_done, ended = self.on_done, list[Job]()
        for piece in pieces:
            if isinstance(piece[2], Exception):
                self._fail(piece[0], named_error(self._queue.plan.labels[number], piece[2]), ended)
            elif self._open:
                self._keep(number, piece)
        self._go_on(number, ended, is_admitted=True)
        if ended and on_done:
            on_done(ended)

    def _keep(self, number: int, piece: Piece) -> None:
        start, stop, _ = piece
        self._pieces[number][start:stop] = [piece] * (stop - start)
        self._done[number] |= (1 << stop) - (1 << start)

    def _go_on(self, finished: int, ended: list[Job], is_admitted: bool) -> None:
        """Starts what was waiting for that step, for each row of members whose values are alike."""
        for number in self._route[finished].followers:
            node = self._route[number]
            ready = self._open & ~self._started[number]
            for source in node.sources:
                ready &= self._done[source]
            self._started[number] |= ready
            while ready:
                start = (ready & -ready).bit_length() - 1
                row = ready >> start
                stop = start + (row + 1 & ~row).bit_length() - 1
                for source in node.sources:
                    stop = min(stop, self._pieces[source][start][1])
                ready &= -1 << stop
                stacks = self._take_values(number, start, stop)
                if number == REPLY:
                    self._answer(start, stop, stacks, ended)
                    continue
                call = Call(
                    *(self._queue.calling, self._queue.plan.members[number], range(start, stop)),
                    stacks,
                    node.output_names,
                    self.deadline,
                    self._origin,
                    _DIALECT,
                    functools.partial(self._on_pieces, number),
                    is_admitted,
                )
                self._calls.append(call)

    def _take_values(self, number: int, start: int, stop: int) -> dict[str, Stack]:
        node, stacks = self._route[number], {}
        for name, source, source_name, added_axes in node.wires:
            first, end, values = self._pieces[source][start]
            if (stack := values.get(source_name)) is None:
                continue  # An optional input. If the step needs it, it says so.
            if stop - start < end - first:
                stack = stack[start - first : stop - first]
            if added_axes and isinstance(stack, np.ndarray):
                is_one_row = added_axes < 0 and stack.shape[1:2] == (1,)
                stack = stack[:, None] if added_axes > 0 else stack[:, 0] if is_one_row else stack
            stacks[name] = stack
        members = (1 << stop) - (1 << start)
        for source in node.sources:  # A step's outputs go once the last step that reads them runs.
            followers = self._route[source].followers
            if len(followers) == 1 or all(
                self._started[at] & members == members for at in followers
            ):
                self._pieces[source][start:stop] = [None] * (stop - start)
        return stacks

    def _answer(self, start: int, stop: int, stacks: dict[str, Any], ended: list[Job]) -> None:
        try:
            stacks = self._checked(stacks)
            # The outputs of several members lie one after another along axis 0.
            is_joined = stop - start > 1 and all(own.ndim > 1 for own in stacks.values())
        except ServeError as error:
            if stop - start == 1:
                self._fail(start, ModelFailed(str(error)), ended)
                return
            is_joined = False
        if is_joined:
            outputs = {
                name: own.reshape(len(own) * own.shape[1], *own.shape[2:])
                for name, own in stacks.items()
            }
        elif stop - start == 1:
            outputs = {name: first_of(own) for name, own in stacks.items()}
        else:
            for at in range(stop - start):
                alone = {name: own[at : at + 1] for name, own in stacks.items()}
                self._answer(start + at, start + at + 1, alone, ended)
            return
        run_ns = time.monotonic_ns() - self.queued_ns
        self._queue.statistics.add_run(self.rows * (stop - start), run_ns)
        ended.append(self.part(start, stop, RunResult(outputs, self.queued_ns, run_ns)))
        self.close(start, stop)

    def _checked(self, stacks: dict[str, Any]) -> dict[str, Any]:
        if not stacks:
            raise InvalidInput("its steps gave none of the outputs that were asked for")
        for name in self.output_names if self._queue.checked_outputs else ():
            declared, stack = self._queue.plan.signature.outputs[name].type, stacks.get(name)
            assert isinstance(declared, TensorType)
            is_usual = type(stack) is np.ndarray and stack.dtype == declared.element.dtype
            if not (is_usual and declared.admits(stacks[name].shape[1:])):
                first = None if stack is None else first_of(stack)
                check_value(first, declared, f"the ensemble's output {quoted(name)}")
            if declared.element.family == "string":
                stacks[name] = as_strings(stacks[name], declared.element, f"output {quoted(name)}")
        return stacks

    def _fail(self, place: int, error: Exception, ended: list[Job]) -> None:
        """Each error is for one member, which so is not taken through the steps again."""
        if self._open >> place & 1:
            ended.append(self.part(place, place + 1, error))
            self.close(place, place + 1, has_left=True)
