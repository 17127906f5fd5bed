"""One model's queue. Requests wait here, and run in threads, in order of arrival.

Each free slot of the pool becomes a lane: a thread that takes jobs until none is left. A busy
model so never waits for the event loop between runs, and the loop collects many results a wake-up.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

from onnxserve.core.errors import DeadlineExceeded
from onnxserve.core.tensors import Value
from onnxserve.runtime.pool import Pool
from onnxserve.runtime.session import RunControl, Session

Outputs = dict[str, Value]


class RunResult(NamedTuple):
    outputs: Outputs
    queue_ns: int
    run_ns: int


# A large model's run empties the CPU's caches, after which answering one request costs several
# times what answering the next does. So under a backlog results are collected in groups, with a
# pause of this share of the time that requests are waiting in the queue anyway.
_PAUSE_SHARE_OF_WAIT = 0.1
_MIN_PAUSE_S = 0.002
_MAX_PAUSE_S = 0.025


class _Job:
    __slots__ = ("control", "inputs", "output_names", "queued_ns", "reply", "started_ns")

    def __init__(
        self,
        inputs: Mapping[str, Value],
        output_names: Sequence[str],
        reply: asyncio.Future[RunResult],
    ) -> None:
        self.inputs = inputs
        self.output_names = output_names
        self.reply = reply
        self.control = RunControl()
        self.queued_ns = self.started_ns = time.monotonic_ns()

    def expire(self, timeout_s: float) -> None:
        if not self.reply.done():
            self.reply.set_exception(DeadlineExceeded(f"no answer within {timeout_s:g} seconds"))


class Scheduler:
    """Its methods are for the event loop only."""

    def __init__(self, pool: Pool, threads: Executor, loop: asyncio.AbstractEventLoop) -> None:
        self._threads = threads
        self._loop = loop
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
        job = _Job(inputs, output_names, self._loop.create_future())
        with self._lock:
            self._waiting.append(job)
            session = self._free_slots.popleft() if self._free_slots else None
        if session is not None:
            self._threads.submit(self._run_lane, session)
        timer = self._loop.call_later(timeout_s, job.expire, timeout_s)
        try:
            return await job.reply
        except BaseException:
            job.control.terminate()
            raise
        finally:
            timer.cancel()
            # A failed future and this frame refer to each other through the traceback.
            del job

    async def wait_until_idle(self) -> None:
        """Returns once no thread uses the pool. No request may be added afterwards."""
        self._is_closing = True
        while len(self._free_slots) < self._slot_count:
            await self._lane_ended.wait()
            self._lane_ended.clear()

    def _run_lane(self, session: Session) -> None:
        while job := self._next_job(session):
            if job.reply.done():
                continue
            job.started_ns = time.monotonic_ns()
            try:
                outputs = session.run(job.inputs, job.output_names, job.control)
            except Exception as error:
                self._finish(job, error)
            else:
                run_ns = time.monotonic_ns() - job.started_ns
                self._finish(job, RunResult(outputs, job.started_ns - job.queued_ns, run_ns))
        if self._is_closing:
            self._loop.call_soon_threadsafe(self._lane_ended.set)

    def _next_job(self, session: Session) -> _Job | None:
        with self._lock:
            if self._waiting:
                return self._waiting.popleft()
            self._free_slots.append(session)
            return None

    def _finish(self, job: _Job, outcome: RunResult | Exception) -> None:
        job.inputs = {}
        self._finished.append((job, outcome))
        if not self._delivery_is_due:
            self._delivery_is_due = True
            self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._delivery_is_due = False
        waited_ns = 0
        while self._finished:
            job, outcome = self._finished.popleft()
            waited_ns = job.started_ns - job.queued_ns
            if job.reply.done():
                continue
            if isinstance(outcome, Exception):
                job.reply.set_exception(outcome)
            else:
                job.reply.set_result(outcome)
        pause_s = min(waited_ns / 1e9 * _PAUSE_SHARE_OF_WAIT, _MAX_PAUSE_S)
        if self._waiting and pause_s >= _MIN_PAUSE_S:
            self._delivery_is_due = True
            self._loop.call_later(pause_s, self._deliver)
