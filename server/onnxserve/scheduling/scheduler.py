"""One model's queue. Requests wait here, and run in threads, alone or merged.

Each free slot of the pool becomes a lane: a thread that takes the oldest job, with whichever others
can join it, until none is left. A busy model so never waits for the event loop between runs, and
an idle one starts at once.
"""

import asyncio
import functools
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from onnxserve.core.errors import ServeError
from onnxserve.core.statistics import ModelStatistics
from onnxserve.core.tensors import Value, size_bytes
from onnxserve.runtime.memory import RunMemory
from onnxserve.runtime.pool import Pool
from onnxserve.runtime.session import Session
from onnxserve.scheduling.admission import Admission
from onnxserve.scheduling.grouping import BatchPlan, choose
from onnxserve.scheduling.job import Job, Run, RunResult
from onnxserve.scheduling.merging import RowCountMismatch

# A large model's run empties the CPU's caches, after which answering one request costs several
# times what answering the next does. So under a backlog results are collected in groups, with a
# pause of this share of the time that requests are waiting in the queue anyway.
_PAUSE_SHARE_OF_WAIT = 0.1
_MIN_PAUSE_S = 0.002
_MAX_PAUSE_S = 0.025
# How far down the queue a lane looks for company, as a multiple of the rows of a batch.
_LOOKAHEAD_BATCHES = 2


class StuckWatch(NamedTuple):
    """`report` is called if a run is still going this long after its deadline."""

    grace_s: float
    report: Callable[[], None]


class _Finished(NamedTuple):
    jobs: Sequence[Job]
    outcomes: Sequence[RunResult | Exception]


class Scheduler:
    """Its methods are for the event loop only."""

    def __init__(
        self,
        pool: Pool,
        admission: Admission,
        memory: RunMemory,
        start_thread: Callable[[Callable[[], None]], None],
        clock_ns: Callable[[], int] = time.monotonic_ns,
    ) -> None:
        self.plan: BatchPlan | None = None  # None while requests run alone.
        self.on_mismatch: Callable[[str], None] = lambda _: None
        self.stuck_watch: StuckWatch | None = None
        self.statistics = ModelStatistics()
        self._admission = admission
        self._memory = memory
        self._start_thread = start_thread
        self._clock_ns = clock_ns
        self._loop = asyncio.get_running_loop()
        self._slot_count = pool.concurrency
        self._lane_ended = asyncio.Event()
        self._is_closing = False
        # Guards the queue, the free slots, and each job's `is_taken`, `reply` and `run`.
        self._lock = threading.Lock()
        self._job_arrived = threading.Condition(self._lock)
        self._waiting: deque[Job] = deque()  # Jobs that are taken stay until they reach its front.
        self._free_slots = deque(pool.slots())
        self._finished: deque[_Finished] = deque()
        self._delivery_is_due = False

    async def run(
        self,
        inputs: Mapping[str, Value],
        output_names: Sequence[str],
        timeout_s: float,
        rows: int | None = None,
    ) -> RunResult:
        """If the caller is cancelled or the time runs out, the job is dropped or terminated."""
        input_bytes = sum(map(size_bytes, inputs.values()))
        self._admission.admit(input_bytes, timeout_s)
        job = Job(
            inputs, input_bytes, output_names, rows, self._loop.create_future(), self._clock_ns()
        )
        timer = self._loop.call_later(timeout_s, job.expire, timeout_s)
        try:
            with self._lock:
                self._waiting.append(job)
                session = self._free_slots.popleft() if self._free_slots else None
                if self.plan and self.plan.max_delay_ns:
                    self._job_arrived.notify_all()
            if session is not None:
                self._start_thread(functools.partial(self._run_lane, session))
            assert job.reply is not None
            return await job.reply
        except BaseException:
            self._abandon(job, timeout_s)
            raise
        finally:
            # A job may lie in the queue for a while yet, and must not keep tensors alive there.
            job.reply = None
            if job.run is None or job.run.is_over:
                job.inputs = {}
            timer.cancel()
            self._admission.release(input_bytes)

    async def wait_until_idle(self) -> None:
        """Returns once no thread uses the pool. No request may be added afterwards."""
        self._is_closing = True
        while len(self._free_slots) < self._slot_count:
            await self._lane_ended.wait()
            self._lane_ended.clear()

    def _abandon(self, job: Job, timeout_s: float) -> None:
        with self._lock:
            job.reply, job.is_taken, run = None, True, job.run
            # Lanes drop taken jobs as they come to them, unless all are held up by long runs.
            if len(self._waiting) > 2 * self._admission.max_requests:
                self._waiting = deque(each for each in self._waiting if not each.is_taken)
        if run is None or run.is_over:
            return
        run.wanted_by -= 1
        if not run.wanted_by:
            run.control.terminate()
            if watch := self.stuck_watch:
                left_s = timeout_s - (self._clock_ns() - job.queued_ns) / 1e9
                self._loop.call_later(left_s + watch.grace_s, lambda: run.is_over or watch.report())

    def _run_lane(self, session: Session) -> None:
        while self._run_next(session):
            pass
        if self._is_closing:
            self._loop.call_soon_threadsafe(self._lane_ended.set)

    def _run_next(self, session: Session) -> bool:
        """False once nothing waits, and the slot has been given back."""
        plan = self.plan
        with self._lock:
            if plan and plan.max_delay_ns:
                self._wait_for_company(plan)
            if not self._drop_taken():
                self._free_slots.append(session)
                return False
            jobs = self._take(plan)
            # Held here, because a caller who leaves takes its job's own reference along.
            requests = [job.inputs for job in jobs]
        if plan is None or len(jobs) == 1 or not self._run_merged(session, plan, jobs, requests):
            for job, inputs in zip(jobs, requests, strict=True):
                self._run_alone(session, job, inputs)
        return True

    def _drop_taken(self) -> bool:
        while self._waiting and self._waiting[0].is_taken:
            self._waiting.popleft()
        return bool(self._waiting)

    def _wait_for_company(self, plan: BatchPlan) -> None:
        while self._drop_taken() and self._waiting[0].rows is not None:
            left_ns = self._waiting[0].queued_ns + plan.max_delay_ns - self._clock_ns()
            rows = sum(job.rows or 0 for job in self._waiting if not job.is_taken)
            if left_ns <= 0 or rows >= plan.max_rows:
                return
            self._job_arrived.wait(left_ns / 1e9)

    def _take(self, plan: BatchPlan | None) -> list[Job]:
        jobs = [first := self._waiting.popleft()]
        if plan and self._waiting and (ticket := first.ticket(plan.merger)):
            waiting = (job for job in self._waiting if not job.is_taken)
            others = list(itertools.islice(waiting, _LOOKAHEAD_BATCHES * plan.max_rows))
            tickets = [job.ticket(plan.merger) for job in others]
            sizes_bytes = [job.input_bytes for job in others]
            jobs += [
                others[at] for at in choose(plan, ticket, tickets, first.input_bytes, sizes_bytes)
            ]
        run = Run(len(jobs))
        for job in jobs:
            job.is_taken, job.run = True, run
        return jobs

    def _run_merged(
        self,
        session: Session,
        plan: BatchPlan,
        jobs: Sequence[Job],
        requests: Sequence[Mapping[str, Value]],
    ) -> bool:
        """False if it failed. Running the members alone then shows whose fault that was."""
        run, merger, started_ns = jobs[0].run, plan.merger, self._clock_ns()
        assert run is not None
        try:
            tickets = [ticket for job in jobs if (ticket := job.ticket(merger))]
            merged = merger.merge(requests, tickets)
            outputs = self._memory.run(session.run, merged, jobs[0].output_names, run.control)
            shares = merger.split(outputs, tickets)
        except RowCountMismatch as mismatch:
            self.plan = None
            self._loop.call_soon_threadsafe(self.on_mismatch, str(mismatch))
            return False
        except Exception:
            return False
        finally:
            run.is_over = True
        run_ns = self._clock_ns() - started_ns
        pairs = zip(jobs, shares, strict=True)
        self._finish(
            jobs, [RunResult(own, started_ns - job.queued_ns, run_ns) for job, own in pairs]
        )
        return True

    def _run_alone(self, session: Session, job: Job, inputs: Mapping[str, Value]) -> None:
        assert job.run is not None
        if job.run.is_over:  # It was merged, and that failed.
            with self._lock:
                if job.reply is None:
                    return
                job.run = Run(1)
        run, started_ns = job.run, self._clock_ns()
        # The probe's timings are in CPU time, which other processes cannot disturb.
        started_cpu_ns = time.thread_time_ns() if job.rows is None else None
        outcome: RunResult | Exception
        try:
            outputs = self._memory.run(session.run, inputs, job.output_names, run.control)
            cpu_ns = started_cpu_ns is not None and time.thread_time_ns() - started_cpu_ns
            run_ns = cpu_ns or self._clock_ns() - started_ns
            outcome = RunResult(outputs, started_ns - job.queued_ns, run_ns)
        except Exception as error:
            # Its traceback would hold this frame, and so the inputs, in a cycle.
            outcome = error.with_traceback(None) if isinstance(error, ServeError) else error
        run.is_over = True
        self._finish([job], [outcome])

    def _finish(self, jobs: Sequence[Job], outcomes: Sequence[RunResult | Exception]) -> None:
        self._finished.append(_Finished(jobs, outcomes))
        if not self._delivery_is_due:
            self._delivery_is_due = True
            self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._delivery_is_due = False
        waited_ns = 0
        while self._finished:
            jobs, outcomes = self._finished.popleft()
            for job, outcome in zip(jobs, outcomes, strict=True):
                job.settle(outcome)
            if isinstance(first := outcomes[0], RunResult) and jobs[0].rows is not None:
                waited_ns = first.queue_ns
                self._admission.note_run(first.run_ns // len(jobs))
                self.statistics.add_run(sum(job.rows or 0 for job in jobs), first.run_ns)
        pause_s = min(waited_ns / 1e9 * _PAUSE_SHARE_OF_WAIT, _MAX_PAUSE_S)
        if self._waiting and pause_s >= _MIN_PAUSE_S:
            self._delivery_is_due = True
            self._loop.call_later(pause_s, self._deliver)
