"""One model's queue. Requests wait here, and run in threads, in order of arrival.

Each free slot of the pool becomes a lane: a thread that takes jobs until none is left. A busy
model so never waits for the event loop between runs, and the loop collects many results a wake-up.
"""

import asyncio
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from onnxserve.core.errors import DeadlineExceeded
from onnxserve.core.tensors import Value, size_bytes
from onnxserve.runtime.memory import RunMemory
from onnxserve.runtime.pool import Pool
from onnxserve.runtime.session import RunControl, Session
from onnxserve.scheduling.admission import Admission

# A large model's run empties the CPU's caches, after which answering one request costs several
# times what answering the next does. So under a backlog results are collected in groups, with a
# pause of this share of the time that requests are waiting in the queue anyway.
_PAUSE_SHARE_OF_WAIT = 0.1
_MIN_PAUSE_S = 0.002
_MAX_PAUSE_S = 0.025


class RunResult(NamedTuple):
    outputs: dict[str, Value]
    queue_ns: int
    run_ns: int


class StuckWatch(NamedTuple):
    """`report` is called if a run is still going this long after its deadline."""

    grace_s: float
    report: Callable[[], None]


class _Job:
    __slots__ = ("control", "inputs", "is_running", "output_names", "queued_ns", "reply")

    def __init__(
        self,
        inputs: Mapping[str, Value],
        output_names: Sequence[str],
        reply: asyncio.Future[RunResult],
    ) -> None:
        self.inputs = inputs
        self.output_names = output_names
        self.reply: asyncio.Future[RunResult] | None = reply  # None once nobody waits.
        self.control = RunControl()
        self.is_running = False
        self.queued_ns = time.monotonic_ns()

    def settle(self, outcome: RunResult | Exception) -> None:
        if self.reply is None or self.reply.done():
            return
        if isinstance(outcome, Exception):
            self.reply.set_exception(outcome)
        else:
            self.reply.set_result(outcome)

    def expire(self, timeout_s: float) -> None:
        self.settle(DeadlineExceeded(f"no answer within {timeout_s:.3g} seconds"))


class Scheduler:
    """Its methods are for the event loop only."""

    def __init__(
        self,
        pool: Pool,
        admission: Admission,
        memory: RunMemory,
        start_thread: Callable[[Callable[[], None]], None],
    ) -> None:
        self.stuck_watch: StuckWatch | None = None
        self._admission = admission
        self._memory = memory
        self._start_thread = start_thread
        self._loop = asyncio.get_running_loop()
        self._slot_count = pool.concurrency
        self._lane_ended = asyncio.Event()
        self._is_closing = False
        # The lock makes "no job is waiting" and "my slot is free" one step for a lane.
        self._lock = threading.Lock()
        self._waiting: deque[_Job] = deque()
        self._free_slots = deque(pool.slots())
        self._finished: deque[tuple[_Job, RunResult | Exception]] = deque()
        self._delivery_is_due = False

    async def run(
        self, inputs: Mapping[str, Value], output_names: Sequence[str], timeout_s: float
    ) -> RunResult:
        """If the caller is cancelled or the time runs out, the job is dropped or terminated."""
        input_bytes = sum(map(size_bytes, inputs.values()))
        self._admission.admit(input_bytes, timeout_s)
        job = _Job(inputs, output_names, self._loop.create_future())
        timer = self._loop.call_later(timeout_s, job.expire, timeout_s)
        try:
            with self._lock:
                self._waiting.append(job)
                session = self._free_slots.popleft() if self._free_slots else None
            if session is not None:
                self._start_thread(functools.partial(self._run_lane, session))
            assert job.reply is not None
            return await job.reply
        except BaseException:
            self._abandon(job, timeout_s)
            raise
        finally:
            job.reply = None
            timer.cancel()
            self._admission.release(input_bytes)

    async def wait_until_idle(self) -> None:
        """Returns once no thread uses the pool. No request may be added afterwards."""
        self._is_closing = True
        while len(self._free_slots) < self._slot_count:
            await self._lane_ended.wait()
            self._lane_ended.clear()

    def _abandon(self, job: _Job, timeout_s: float) -> None:
        job.control.terminate()
        with self._lock:
            job.reply = None
            if not job.is_running:
                job.inputs = {}
            # Lanes drop abandoned jobs as they come to them, unless all are held up by long runs.
            if len(self._waiting) > 2 * self._admission.max_requests:
                self._waiting = deque(each for each in self._waiting if each.reply is not None)
        if job.is_running and (watch := self.stuck_watch):
            left_s = timeout_s - (time.monotonic_ns() - job.queued_ns) / 1e9
            self._loop.call_later(left_s + watch.grace_s, lambda: job.is_running and watch.report())

    def _run_lane(self, session: Session) -> None:
        while job := self._next_job(session):
            self._finished.append((job, self._execute(job, session)))
            if not self._delivery_is_due:
                self._delivery_is_due = True
                self._loop.call_soon_threadsafe(self._deliver)
        if self._is_closing:
            self._loop.call_soon_threadsafe(self._lane_ended.set)

    def _next_job(self, session: Session) -> _Job | None:
        with self._lock:
            while self._waiting:
                job = self._waiting.popleft()
                if job.reply is not None:
                    job.is_running = True
                    return job
            self._free_slots.append(session)
            return None

    def _execute(self, job: _Job, session: Session) -> RunResult | Exception:
        started_ns = time.monotonic_ns()
        try:
            outputs = self._memory.run(session.run, job.inputs, job.output_names, job.control)
        except Exception as error:
            return error
        finally:
            job.is_running, job.inputs = False, {}
        return RunResult(outputs, started_ns - job.queued_ns, time.monotonic_ns() - started_ns)

    def _deliver(self) -> None:
        self._delivery_is_due = False
        waited_ns = 0
        while self._finished:
            job, outcome = self._finished.popleft()
            job.settle(outcome)
            if isinstance(outcome, RunResult):
                waited_ns = outcome.queue_ns
                self._admission.note_run(outcome.run_ns)
        pause_s = min(waited_ns / 1e9 * _PAUSE_SHARE_OF_WAIT, _MAX_PAUSE_S)
        if self._waiting and pause_s >= _MIN_PAUSE_S:
            self._delivery_is_due = True
            self._loop.call_later(pause_s, self._deliver)
