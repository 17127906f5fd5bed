"""A Python model's queue, in the model's process.

The code has a thread of its own, so that deadlines, heartbeats and its calls go on beside it.
Requests cross to that thread, and answers come back, as many at a time as there are.
"""

import asyncio
import contextlib
import queue
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from onnxserve.config.model_config import ModelConfig
from onnxserve.core.errors import deadline_passed
from onnxserve.core.sequences import SequenceStep
from onnxserve.core.tensors import Array, Value, total_bytes
from onnxserve.models.python.work import Code, Execution, Outcome, Work
from onnxserve.scheduling.admission import Admission, no_room
from onnxserve.scheduling.job import Deadline, Job, RunResult
from onnxserve.scheduling.scheduler import StuckWatch
from onnxserve.telemetry.statistics import ModelStatistics

# Joining larger answers would cost more than it saves.
_MAX_JOINED_BYTES = 32 * 1024

# An execution, its outcomes, and when it began and ended.
_Finished = tuple[Execution, Sequence[Outcome], int, int]


class PythonQueue:
    """A `Queue` and a `HostedQueue`. All but `serve` is for the event loop."""

    after_pause = None

    def __init__(
        self,
        code: Code,
        config: ModelConfig,
        default_max_bytes: int,
        note_start: Callable[[int], None],
        stuck_watch: StuckWatch,
    ) -> None:
        """`note_start` gets each member, in the code's thread, before the code does."""
        self.statistics = ModelStatistics()
        self.slot_count = config.batching.max_rows if code.is_async else 1
        self._code, self._note_start, self._stuck_watch = code, note_start, stuck_watch
        self._max_delay_ns = int(config.batching.max_delay_ms * 1e6)
        max_bytes = config.queue.max_bytes or default_max_bytes
        self._admission = Admission(config.queue.max_requests, max_bytes, self.slot_count)
        self._loop = asyncio.get_running_loop()
        self._unfinished: set[Work] = set()
        self._arrived: queue.SimpleQueue[Work | None] = queue.SimpleQueue()  # None ends `serve`.
        self._wake: Callable[[], object] | None = None  # Where the code has an event loop.
        self._finished: deque[_Finished] = deque()
        self._delivery_is_due = False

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
        stacks = stacks or {name: cast(Array, value)[None] for name, value in inputs.items()}
        size_bytes, now_ns = total_bytes(stacks) // len(members), time.monotonic_ns()
        count, jobs = len(members), list[Job]()
        if not is_admitted:
            room, limit = self._admission.room(size_bytes, deadline.at_ns - now_ns, now_ns)
            if room < count:
                refused = Job(members[room:], {}, (), rows, size_bytes, deadline, on_done)
                refused.outcome = no_room(limit, deadline.timeout_s)
                self._loop.call_soon(lambda: on_done([refused]) if refused.on_done else None)
                count, jobs = room, [refused]
        if count:
            work = Work(members[:count], {}, output_names, rows, size_bytes, deadline, on_done)
            work.stacks, work.open, work.executions = stacks, set(range(count)), {}
            work.queued_ns, work.spent_ns = now_ns, 0
            work.timer = self._loop.call_later((deadline.at_ns - now_ns) / 1e9, self._expire, work)
            self._admission.enter(work)
            self._unfinished.add(work)
            self._hand_over(work)
            jobs.append(work)
        return jobs

    def leave(self, job: Job, place: int) -> None:
        if isinstance(job, Work) and place in job.open:
            self._give_up(job, place)
            if not job.open:
                self._end(job)

    def cancel(self, job: Job) -> None:
        for place in range(job.count):
            self.leave(job, place)
        job.on_done = None

    def check_room(self, deadline: Deadline, may_be_brief: bool = False) -> None:
        """`add` refuses what does not fit."""

    def depth(self) -> int:
        return sum(len(work.open - set(work.executions)) for work in self._unfinished)

    def stop(self) -> None:
        self._hand_over(None)

    def _hand_over(self, work: Work | None) -> None:
        self._arrived.put(work)
        if self._wake:
            self._wake()

    def _give_up(self, work: Work, place: int) -> None:
        work.open.discard(place)
        execution = work.executions.get(place)
        if execution is None or execution.is_over or execution.wanted_members():
            return
        if task := execution.task:
            task.get_loop().call_soon_threadsafe(task.cancel)
        elif execution.drop_calls:
            execution.drop_calls(execution)
        watch, left_s = self._stuck_watch, (work.deadline.at_ns - time.monotonic_ns()) / 1e9
        self._loop.call_later(left_s + watch.grace_s, lambda: execution.is_over or watch.report())

    def _expire(self, work: Work) -> None:
        error, places = deadline_passed(work.deadline.timeout_s), sorted(work.open)
        for place in places:
            self._give_up(work, place)
        self._settle(work, [work.part(place, place + 1, error) for place in places])

    def _deliver(self) -> None:
        self._delivery_is_due = False
        by_work: dict[Work, list[tuple[int, Outcome, int, int]]] = {}
        for _ in range(len(self._finished)):
            execution, outcomes, started_ns, ended_ns = self._finished.popleft()
            rows, run_ns = 0, ended_ns - started_ns
            for (work, place), outcome in zip(execution.members, outcomes, strict=True):
                rows += work.rows
                work.spent_ns += run_ns // len(outcomes)
                if place in work.open:
                    work.open.remove(place)
                    by_work.setdefault(work, []).append((place, outcome, started_ns, ended_ns))
            self.statistics.add_run(rows, run_ns)
            if execution.drop_calls:
                execution.drop_calls(execution)
        for work, answers in by_work.items():
            if not work.open:
                self._admission.note_run([work], work.spent_ns, answers[-1][3])
            self._settle(work, list(_parts(work, answers)))

    def _settle(self, work: Work, parts: list[Job]) -> None:
        on_done = work.on_done
        assert on_done
        if not work.open:  # Its owner knows only the job itself, so that stands for the last part.
            self._end(work)
            last, parts[-1] = parts[-1], work
            work.members, work.count, work.outcome = last.members, last.count, last.outcome
        on_done(parts)
        work.outcome = None

    def _end(self, work: Work) -> None:
        assert work.timer
        work.timer.cancel()
        self._admission.leave(work)
        self._unfinished.remove(work)
        work.on_done, work.timer, work.stacks, work.executions = None, None, {}, {}

    # The rest is for the code's thread.

    def serve(self, code_loop: asyncio.AbstractEventLoop) -> None:
        """Returns after `stop`."""
        if self._code.is_async:
            self._serve_at_once(code_loop)
        else:
            self._serve_in_turn()

    def _serve_in_turn(self) -> None:
        code, waiting = self._code, deque[tuple[Work, int]]()
        while waiting or self._take(waiting, None):
            members = self._batch(waiting) if code.max_rows else [waiting.popleft()]
            if begun := self._begin(members):
                started_ns = time.monotonic_ns()
                self._finish(begun[0], code.run(*begun), started_ns)
            begun = None  # Its tensors must not wait here for the next request.

    def _serve_at_once(self, loop: asyncio.AbstractEventLoop) -> None:
        waiting, running = deque[tuple[Work, int]](), set[Execution]()
        is_stopping = False

        async def run(execution: Execution, inputs: dict[str, Array]) -> None:
            execution.task, started_ns = asyncio.current_task(), time.monotonic_ns()
            if execution.wanted_members():
                outcome = await self._code.run_async(execution, inputs)
                self._finish(execution, [outcome], started_ns)
            else:  # It left while there was no task to cancel.
                execution.is_over, execution.task = True, None
            running.remove(execution)
            if waiting:
                start_more()

        def start_more() -> None:
            while waiting and len(running) < self.slot_count:
                if begun := self._begin([waiting.popleft()]):
                    running.add(begun[0])
                    loop.create_task(run(begun[0], begun[1][0]))

        def take_arrived() -> None:
            nonlocal is_stopping
            while not self._arrived.empty():
                if not self._take(waiting, 0):
                    is_stopping = True
                    loop.stop()
            start_more()

        self._wake = lambda: loop.call_soon_threadsafe(take_arrived)
        self._wake()
        while not is_stopping:
            # A task of the code's own that calls `sys.exit` stops the loop too.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    def _take(self, waiting: deque[tuple[Work, int]], timeout_s: float | None) -> bool:
        """False if it is to stop. Raises queue.Empty."""
        if work := self._arrived.get(timeout=timeout_s):
            waiting.extend((work, place) for place in range(work.count))
        return work is not None

    def _batch(self, waiting: deque[tuple[Work, int]]) -> list[tuple[Work, int]]:
        """As Triton's dynamic batcher: the oldest, and those after it that have its shapes."""
        members = [waiting.popleft()]
        first = members[0][0]
        rows, shapes = first.rows, _shapes(first)
        while rows < self._code.max_rows:
            if not waiting:
                left_ns = first.queued_ns + self._max_delay_ns - time.monotonic_ns()
                try:
                    if not self._take(waiting, max(left_ns, 0) / 1e9):
                        self._arrived.put(None)
                        break
                except queue.Empty:
                    break
            work = waiting[0][0]
            rows += work.rows
            if rows > self._code.max_rows or (work is not first and _shapes(work) != shapes):
                break
            members.append(waiting.popleft())
        return members

    def _begin(
        self, members: list[tuple[Work, int]]
    ) -> tuple[Execution, list[dict[str, Array]]] | None:
        """Leaves out those who have gone. The event loop may let a member go between any lines."""
        execution, inputs, now_ns = Execution(members), [], time.monotonic_ns()
        wanted = []
        for member in members:
            work, place = member
            work.executions[place], numbers, own = execution, work.members, work.inputs_of(place)
            if place in work.open and now_ns < work.deadline.at_ns:
                self._note_start(numbers[place])
                wanted.append(member)
                inputs.append(own)
        execution.members, execution.is_over = wanted, not wanted
        return (execution, inputs) if wanted else None

    def _finish(self, execution: Execution, outcomes: Sequence[Outcome], started_ns: int) -> None:
        execution.is_over, execution.task = True, None
        self._finished.append((execution, outcomes, started_ns, time.monotonic_ns()))
        if not self._delivery_is_due:
            self._delivery_is_due = True
            self._loop.call_soon_threadsafe(self._deliver)


def _shapes(work: Work) -> dict[str, tuple[int, ...]]:
    return {name: stack.shape[2:] for name, stack in work.stacks.items()}


def _parts(work: Work, answers: list[tuple[int, Outcome, int, int]]) -> Iterator[Job]:
    """Answers that follow one another, in alike shapes, go back as one."""
    forms, start = [_form(outcome) for _, outcome, _, _ in answers], 0
    for stop in range(1, len(answers) + 1):
        place, outcome, started_ns, _ = answers[start]
        goes_on = stop < len(answers) and answers[stop][0] == place + stop - start
        if goes_on and forms[start] and forms[stop] == forms[start]:
            continue
        result: RunResult | Exception
        if isinstance(outcome, Exception):
            result = outcome
        else:
            outputs: dict[str, Any] = outcome
            if stop - start > 1:
                alike: list[Any] = [each[1] for each in answers[start:stop]]
                outputs = {name: np.concatenate([own[name] for own in alike]) for name in outcome}
            result = RunResult(outputs, started_ns, answers[stop - 1][3] - started_ns)
        yield work.part(place, place + stop - start, result)
        start = stop


def _form(outcome: Outcome) -> list[Any] | None:
    """None for one that is not to be joined with others along axis 0."""
    if isinstance(outcome, Exception):
        return None
    form = []
    for name, array in outcome.items():
        if not array.ndim or array.nbytes > _MAX_JOINED_BYTES:
            return None
        form.append((name, array.dtype, array.shape))
    return form
