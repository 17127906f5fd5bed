"""One model's call of another: an ensemble's step, or Python code's. For the event loop only."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxserve.config.pipelines import GRAPH
from onnxserve.core.element_types import BYTES
from onnxserve.core.errors import (
    DeadlineExceeded,
    ModelFailed,
    ServeError,
    Unavailable,
    outcome_of,
    without_frames,
)
from onnxserve.core.sequences import SequenceStep
from onnxserve.core.signature import Signature
from onnxserve.core.tensors import Stack, Value, aligned, as_strings, first_of
from onnxserve.core.value_types import TensorType, present_type
from onnxserve.models.lineup import Lineup
from onnxserve.models.model import Model
from onnxserve.models.registry import Registry
from onnxserve.models.state_holders import find_holders
from onnxserve.scheduling.job import Deadline, Job, RunResult

log = logging.getLogger(__name__)

# The first place of some members, the one after their last, and their outputs or their error.
Piece = tuple[int, int, Mapping[str, Stack] | Exception]
# Replaces the encoded pictures among a model's inputs by its tensors.
DecodePictures = Callable[[Model, dict[str, Value], Deadline], Awaitable[None]]


class Origin(NamedTuple):
    """What goes with requests from model to model."""

    lineup: Lineup
    requests: Sequence[Any]  # The callers' own, by place.
    waiting: tuple[Any, ...] = ()  # The queues of the Python models that wait, outermost first.
    sequence_steps: Sequence[SequenceStep] = ()  # By place, for the models that keep state.


class InnerMembers(list[int]):
    """Places, as the members of a model that may itself call others."""

    origin: Origin


class Calling(NamedTuple):
    """What a worker gives the models that call others."""

    registry: Registry
    decode_pictures: DecodePictures

    def origin_of(self, members: Sequence[Any], steps: Sequence[SequenceStep] = ()) -> Origin:
        """With its requests in the order of `members`. Its lineup must be released afterwards."""
        if type(members) is InnerMembers:
            lineup, requests, waiting, _ = members.origin
            origin = Origin(lineup, [requests[place] for place in members], waiting, steps)
        else:
            origin = Origin(self.registry.lineup, members, (), steps)
        origin.lineup.hold()
        return origin


class Call:
    """Alike members' run of one model. They get what a caller of that model would get."""

    __slots__ = (
        *("_began_ns", "_calling", "_deadline", "_dialect", "_jobs", "_model", "_on_pieces"),
        *("_open", "_origin", "_output_names", "_stacks", "_start", "_tasks"),
    )

    def __init__(
        self,
        calling: Calling,
        model: Model,
        places: range,
        stacks: Mapping[str, Stack],
        output_names: Sequence[str],
        deadline: Deadline,
        origin: Origin,
        dialect: str,
        on_pieces: Callable[[list[Piece]], None],
        is_admitted: bool,
        is_located: bool = False,
    ) -> None:
        """`on_pieces` hears later of each member that has not left, and perhaps of others."""
        self._calling, self._model, self._origin, self._dialect = calling, model, origin, dialect
        self._start, self._stacks, self._output_names = places.start, stacks, output_names
        self._deadline, self._began_ns = deadline, time.monotonic_ns()
        self._on_pieces = on_pieces
        self._open = set(places)
        self._jobs: list[Job] = []
        self._tasks: dict[int, asyncio.Task[None]] = {}
        model.begin_lease()
        if model.info.state and calling.registry.has_rivals and not is_located:
            self._tasks = {at: asyncio.create_task(self._follow_sequence(at)) for at in places}
        else:
            self._add(places, is_admitted)

    def leave(self, place: int) -> None:
        if place not in self._open:
            return
        for job in self._jobs:
            if place in job.members:
                self._model.scheduler.leave(job, job.members.index(place))
        if task := self._tasks.get(place):
            task.cancel()
        self._count_failure(asyncio.CancelledError())
        self._close([place])

    def _add(self, places: range, is_admitted: bool) -> None:
        signature, stacks = self._model.info.signature, self._stacks
        if len(places) == 1:  # Otherwise it is all of them.
            at = places.start - self._start
            stacks = {name: own[at : at + 1] for name, own in stacks.items()}
        try:
            stacks = {name: _as_taken(own, name, signature) for name, own in stacks.items()}
            inputs = {name: first_of(own) for name, own in stacks.items()}
            has_pictures = signature.picture_input and signature.has_pictures(inputs)
            if len(places) == 1:
                inputs = {name: aligned(value) for name, value in inputs.items()}
            elif has_pictures or not (stacks and signature.can_stack):
                self._add_each(places, is_admitted)
                return
            if has_pictures:
                decoding = self._decode(places, inputs, is_admitted)
                self._tasks[places.start] = asyncio.create_task(decoding)
                return
            signature.check_inputs(inputs)
            self._queue(places, inputs, stacks if len(places) > 1 else None, is_admitted)
        except Exception as error:
            if len(places) > 1:
                self._add_each(places, is_admitted)
            else:
                asyncio.get_running_loop().call_soon(self._fail, places.start, error)

    async def _follow_sequence(self, place: int) -> None:
        """While the model is being replaced, a sequence goes on where it began."""
        step, info, at = self._origin.sequence_steps[place], self._model.info, place - self._start
        found: asyncio.Queue[Any] = asyncio.Queue()
        holder = None
        with contextlib.suppress(ServeError):  # Its own build then says what is wrong.
            if not step.is_start and (
                rivals := self._calling.registry.rival_holders(info.name, "")
            ):
                find_holders(rivals, [step.key], found.put_nowait)
                (holder,) = await found.get()
        stacks = {name: own[at : at + 1] for name, own in self._stacks.items()}
        call = Call(
            self._calling,
            holder or self._model,
            range(place, place + 1),
            stacks,
            self._output_names,
            self._deadline,
            self._origin,
            self._dialect,
            found.put_nowait,
            is_admitted=True,
            is_located=True,
        )
        try:
            self._deliver(await found.get())
        finally:
            call.leave(place)

    def _add_each(self, places: Sequence[int], is_admitted: bool) -> None:
        for place in places:
            if place in self._open:
                self._add(range(place, place + 1), is_admitted)

    async def _decode(self, places: range, inputs: dict[str, Value], is_admitted: bool) -> None:
        try:
            await self._calling.decode_pictures(self._model, inputs, self._deadline)
            self._queue(places, inputs, None, is_admitted)
        except Exception as error:
            self._fail(places.start, error)

    def _queue(
        self, places: range, inputs: Mapping[str, Value], stacks: Any, is_admitted: bool
    ) -> None:
        members: Sequence[int] = places
        if self._model.info.config.kind != GRAPH:
            members = InnerMembers(places)
            members.origin = self._origin
        steps = self._origin.sequence_steps if self._model.info.has_state else ()
        self._jobs += self._model.add(
            *(members, inputs, stacks, self._output_names, self._deadline),
            on_done=self._on_done,
            is_admitted=is_admitted,
            sequence_steps=steps[places.start : places.stop],
        )

    def _on_done(self, jobs: list[Job]) -> None:
        rows: list[list[Job]] = []  # The members of each follow one another.
        pieces: list[Piece] = []
        for job in jobs:
            outcome = job.outcome
            if isinstance(outcome, RunResult):
                self._count_successes(job, outcome)
                if rows and rows[-1][-1].members[-1] + 1 == job.members[0]:
                    rows[-1].append(job)
                else:
                    rows.append([job])
            elif job.count > 1 and not (
                isinstance(outcome, Unavailable | DeadlineExceeded) or self._model.info.has_state
            ):
                self._add_each(job.members, is_admitted=True)  # That shows whose fault it was.
            elif outcome is not None:
                pieces += [self._failure(at, outcome) for at in job.members if at in self._open]
        for row in rows:
            pieces += self._outputs_of(row)
        self._deliver(pieces)

    def _outputs_of(self, jobs: list[Job]) -> list[Piece]:
        try:
            if (outputs := self._model.outputs_of(jobs)) is not None:
                return [(jobs[0].members[0], jobs[-1].members[-1] + 1, outputs)]
        except Exception as error:
            if len(jobs) == 1:
                return [self._failure(place, error) for place in jobs[0].members]
        return [piece for job in jobs for piece in self._outputs_of([job])]

    def _fail(self, place: int, error: Exception) -> None:
        if place in self._open:
            self._deliver([self._failure(place, error)])

    def _failure(self, place: int, error: Exception) -> Piece:
        self._count_failure(error)
        if watch := getattr(self._origin.requests[place], "watch", None):
            info = self._model.info
            watch.note_call(info.name, info.version, self._began_ns, time.monotonic_ns())
        if not isinstance(error, ServeError):
            log.error("a run of model '%s' failed", self._model.info.name, exc_info=error)
            error = ModelFailed("internal error; the log has it")
        return place, place + 1, without_frames(error)

    def _deliver(self, pieces: list[Piece]) -> None:
        on_pieces = self._on_pieces
        if pieces and self._open:
            for start, stop, _ in pieces:
                self._close(range(start, stop))
            on_pieces(pieces)

    def _close(self, places: Sequence[int]) -> None:
        if self._open:
            self._open.difference_update(places)
            if not self._open:
                # Jobs and callers refer to this object, and would keep its tensors in a cycle.
                self._stacks, self._jobs, self._tasks, self._on_pieces = {}, [], {}, _ignore
                self._model.end_lease()

    def _count_successes(self, job: Job, result: RunResult) -> None:
        began_ns, ran_ns = self._began_ns, result.started_ns + result.run_ns
        times_ns = began_ns, began_ns, result.started_ns, ran_ns, time.monotonic_ns()
        self._model.scheduler.statistics.add_successes(self._dialect, job.count, job.rows, times_ns)
        requests, info = self._origin.requests, self._model.info
        if getattr(requests[job.members[0]], "watch", None):
            for place in job.members:
                if watch := requests[place].watch:
                    watch.note_call(info.name, info.version, began_ns, times_ns[-1])

    def _count_failure(self, error: BaseException) -> None:
        took_ns = time.monotonic_ns() - self._began_ns
        self._model.scheduler.statistics.add_failure(self._dialect, outcome_of(error), took_ns)


def named_error(label: str, error: Exception) -> Exception:
    return type(error)(f"{label}: {error}")


def _ignore(_: object) -> None:
    pass


def _as_taken(stack: Stack, name: str, signature: Signature) -> Stack:
    """Text goes to an input of bytes as UTF-8, and the other way round."""
    if not (isinstance(stack, np.ndarray) and stack.dtype.hasobject):
        return stack
    spec = signature.input(name)
    declared = present_type(spec.type)
    if name == signature.picture_input:
        return as_strings(stack, BYTES, spec.label)
    if isinstance(declared, TensorType) and declared.element.family == "string":
        return as_strings(stack, declared.element, spec.label)
    return stack
