"""One model's queue. Requests wait here, and run in threads, alone or merged.

Each free slot of the pool becomes a lane: a thread that takes the oldest job, with whichever others
can join it, until none is left. A busy model so never waits for the event loop between runs, and
an idle one starts at once.

Brief jobs take no slot and never wait. Those of one turn of the event loop run on it, at its end.
"""

import asyncio
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from onnxserve.core.errors import OutOfRunMemory, deadline_passed
from onnxserve.core.sequences import SequenceStep
from onnxserve.core.tensors import Array, Value, total_bytes
from onnxserve.runtime.lane import Lane
from onnxserve.runtime.memory import RunMemory
from onnxserve.runtime.pool import Pool
from onnxserve.runtime.session import Session
from onnxserve.scheduling.admission import Admission, no_room
from onnxserve.scheduling.brief_runs import TIMED_OF_A_GROUP, BriefRuns
from onnxserve.scheduling.grouping import Merging, divide, drop_taken, take
from onnxserve.scheduling.job import Deadline, Job, Run, RunResult
from onnxserve.scheduling.running import Finished, Runner
from onnxserve.telemetry.statistics import ModelStatistics

# A large model's run empties the CPU's caches, after which answering one request costs several
# times what answering the next does. So under a backlog results are collected in groups, with a
# pause of this share of the time that requests are waiting in the queue anyway.
_PAUSE_SHARE_OF_WAIT = 0.1
_MIN_PAUSE_S = 0.002
_MAX_PAUSE_S = 0.025
_REVIEW_INTERVAL_NS = 100_000_000
# A GPU's first runs load kernels, and TensorRT builds its engine in them.
_OWN_RUN_ON_GPU_TIMEOUT_S = 600.0


class StuckWatch(NamedTuple):
    """`report` is called if a run is still going this long after its deadline."""

    grace_s: float
    report: Callable[[], None]


class Scheduler:
    """Its methods are for the event loop only."""

    def __init__(
        self,
        pool: Pool,
        admission: Admission,
        memory: RunMemory,
        start_thread: Callable[[Callable[[], None]], None],
        at_end_of_turn: Callable[[Callable[[], None]], None],
        clock_ns: Callable[[], int] = time.monotonic_ns,
        on_start: Callable[[Sequence[Job]], None] | None = None,
    ) -> None:
        """`on_start` is called before each run, by the thread that makes it."""
        self.merging: Merging | None = None  # None while requests run alone.
        self.brief_runs: BriefRuns | None = None  # None where every run needs a thread.
        self.on_mismatch: Callable[[str], None] = lambda _: None
        self.on_answered: Callable[[Job], None] | None = None
        self.on_run: Callable[[Sequence[Job], int, int], None] | None = None  # CPU time, and end.
        self.stuck_watch: StuckWatch | None = None
        self.statistics = ModelStatistics()
        self.slot_count = pool.concurrency
        # During a pause under a backlog, steps that are best taken when it ends. Otherwise None.
        self.after_pause: list[Callable[[], None]] | None = None
        self._crowded_from = pool.crowded_from
        self._is_on_gpu = any(lane.gpu for lane in pool.lanes)
        self._admission = admission
        self._start_thread = start_thread
        self._at_end_of_turn = at_end_of_turn
        self._clock_ns = clock_ns
        self._loop = asyncio.get_running_loop()
        self._lane_ended = asyncio.Event()
        self._is_closing = False
        # Guards the queue, the free slots, and each job's `is_taken`, `on_done` and `run`.
        self._lock = threading.Lock()
        self._job_arrived = threading.Condition(self._lock)
        self._waiting: deque[Job] = deque()  # Jobs that are taken stay until they reach its front.
        self._free_slots = deque(pool.slots())
        self._finished: deque[Finished] = deque()
        self._delivery_is_due = False
        self._next_review_ns = 0
        self._in_thread = Runner(
            *(memory.run, self._finish, self._mismatch, self._run_again),
            *(clock_ns, time.thread_time_ns, on_start),
        )
        self._brief_session = pool.sessions[0]
        self._brief_jobs: deque[Job] = deque()
        self._brief_finished: list[Finished] = []
        self._brief_run = run = Run(0, 0)  # Nothing can stop those runs, so one serves them all.
        finish = self._brief_finished.append
        self._on_loop = Runner(
            memory.run_at_once, finish, self._mismatch, lambda _: run, clock_ns, clock_ns, on_start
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
        """Queues requests that are alike. `on_done` hears of each later, of refused ones too.

        `inputs` and `rows` are the first member's. For several, `stacks` has each input of them
        all, along a new axis 0. A model with state takes one of `sequence_steps` for each.
        """
        size_bytes = total_bytes(stacks or inputs) // len(members)
        brief_runs, merging, now_ns = self.brief_runs, self.merging, self._clock_ns()
        key = brief_runs and brief_runs.key(inputs, output_names, size_bytes)
        is_brief = brief_runs is not None and key in brief_runs.keys
        count, jobs = len(members), []
        if not (is_brief or is_admitted):
            room, limit = self._admission.room(size_bytes, deadline.at_ns - now_ns, now_ns)
            if room < count:
                refused = Job(members[room:], {}, (), rows, size_bytes, deadline, on_done)
                refusal = Finished([refused], [no_room(limit, deadline.timeout_s)], 0)
                self._at_end_of_turn(functools.partial(self._settle, [refusal]))
                count, jobs = room, [refused]
        alone_count = count if runs_alone else 0
        if count and brief_runs and not is_brief and brief_runs.wants_timing(key):
            alone_count = max(alone_count, min(count, TIMED_OF_A_GROUP))
        shares = divide(merging, inputs, stacks, count, size_bytes, alone_count)
        for places, own_inputs, extent in shares:
            job = Job(
                members[places], own_inputs, output_names, rows, size_bytes, deadline, on_done
            )
            job.brief_key, job.queued_ns, job.extent = key, now_ns, extent
            job.runs_alone, job.sequence_steps = places.start < alone_count, sequence_steps[places]
            jobs.append(job)
            if not is_brief:
                self._queue(job)
                continue
            if not self._brief_jobs:
                self._at_end_of_turn(self._run_brief_jobs)
            self._brief_jobs.append(job)
        return jobs

    async def run_own(
        self,
        inputs: Mapping[str, Value],
        output_names: Sequence[str],
        timeout_s: float,
        rows: int = 0,
    ) -> RunResult:
        """For warming up and probing. `rows` is the step that it is to warm up, if any."""
        timeout_s = _OWN_RUN_ON_GPU_TIMEOUT_S if self._is_on_gpu else timeout_s
        ended: asyncio.Future[Any] = self._loop.create_future()
        deadline = Deadline.after(self._clock_ns(), timeout_s)
        self.check_room(deadline)

        def on_done(jobs: list[Job]) -> None:
            if not ended.done():
                ended.set_result(jobs[0].outcome)

        job = Job([None], inputs, output_names, rows, total_bytes(inputs), deadline, on_done)
        job.is_own, job.runs_alone, job.queued_ns = True, True, self._clock_ns()
        self._queue(job)
        try:
            outcome: RunResult | Exception = await ended
        finally:
            self.cancel(job)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def cancel(self, job: Job) -> None:
        """Drops it from the queue, or stops its run if no other job wants that."""
        if job.on_done is not None:
            self._give_up(job)
            job.forget()

    def leave(self, job: Job, place: int) -> None:
        """The caller of the member in that place has gone. The last to go cancels the job."""
        job.waiting_count -= 1
        if not job.waiting_count:
            self.cancel(job)

    def check_room(self, deadline: Deadline, may_be_brief: bool = False) -> None:
        """Raises Unavailable if even the smallest request would be refused now."""
        if may_be_brief and self.brief_runs and self.brief_runs.keys:
            return
        now_ns = self._clock_ns()
        room, limit = self._admission.room(0, deadline.at_ns - now_ns, now_ns)
        if not room:
            raise no_room(limit, deadline.timeout_s)

    def depth(self) -> int:
        with self._lock:
            return sum(job.count for job in self._waiting if not job.is_taken)

    async def wait_until_idle(self) -> None:
        """Returns once no thread uses the pool. No request may be added afterwards."""
        self._is_closing = True
        while len(self._free_slots) < self.slot_count:
            await self._lane_ended.wait()
            self._lane_ended.clear()

    def forget_hooks(self) -> None:
        """Once it is idle. They refer back to it, and cycles wait long for the collector."""
        self.merging = self.brief_runs = self.on_answered = self.on_run = None
        self.on_mismatch = lambda _: None
        del self._in_thread, self._on_loop

    def _queue(self, job: Job) -> None:
        self._admit(job)
        self._enqueue(job)

    def _admit(self, job: Job) -> None:
        self._admission.enter(job)
        left_s = (job.deadline.at_ns - self._clock_ns()) / 1e9
        job.timer = self._loop.call_later(left_s, self._expire, job)

    def _enqueue(self, job: Job) -> None:
        with self._lock:
            self._waiting.append(job)
            session = self._free_slots.popleft() if self._free_slots else None
            if self.merging and self.merging.max_delay_ns:
                self._job_arrived.notify_all()
        if session is not None:
            self._start_thread(functools.partial(self._run_lane, session))

    def _run_brief_jobs(self) -> None:
        assert self.brief_runs
        now_ns, waiting, self._brief_jobs = self._clock_ns(), self._brief_jobs, deque()
        for job in waiting:
            if now_ns > job.deadline.at_ns:
                self._expire(job)
        self.brief_runs.run_here(self._run_on_loop, waiting)
        runs = []
        for finished in self._brief_finished:
            job = finished.jobs[0]
            if isinstance(finished.outcomes[0], OutOfRunMemory):  # Only a thread can wait for it.
                job.is_taken = False
                self._queue(job)
            else:
                count = job.count * len(finished.jobs)
                self.brief_runs.note_run_on_loop(job.brief_key, count, finished.cpu_ns)
                runs.append(finished)
        self._brief_finished.clear()
        self._settle(runs)

    def _run_on_loop(self, waiting: deque[Job]) -> None:
        while drop_taken(waiting):
            merging = self.merging
            jobs = take(waiting, merging)
            requests, merger = [job.inputs for job in jobs], merging and merging.merger
            self._on_loop.run(self._brief_session, merger, self._brief_run, jobs, requests)

    def _mismatch(self, reason: str) -> None:
        self.merging = None
        self._loop.call_soon_threadsafe(self.on_mismatch, reason)

    def _expire(self, job: Job) -> None:
        self._refuse(job, deadline_passed(job.deadline.timeout_s))
        self._review()

    def _refuse(self, job: Job, error: Exception) -> None:
        if on_done := job.on_done:
            self._give_up(job)
            job.outcome = error
            on_done([job])
            job.forget()

    def _give_up(self, job: Job) -> None:
        with self._lock:
            job.on_done, job.is_taken, run = None, True, job.run
            # Lanes drop taken jobs as they come to them, unless all are held up by long runs.
            if len(self._waiting) > 2 * self._admission.max_requests:
                self._waiting = deque(each for each in self._waiting if not each.is_taken)
        self._release(job)
        if run is None or run.is_over:
            return
        run.wanted_by -= 1
        if not run.wanted_by:
            run.control.terminate()
            now_ns = self._clock_ns()
            if now_ns - run.started_ns > job.expected[1]:  # It would have taken at least this long.
                self._admission.note_run([job], now_ns - run.started_ns, now_ns)
            if watch := self.stuck_watch:
                wait_s = (job.deadline.at_ns - now_ns) / 1e9 + watch.grace_s
                self._loop.call_later(wait_s, lambda: run.is_over or watch.report())

    def _release(self, job: Job) -> None:
        if job.timer:
            job.timer.cancel()
            job.timer = None
            self._admission.leave(job)

    def _review(self) -> None:
        now_ns = self._clock_ns()
        if self._waiting and now_ns >= self._next_review_ns:
            self._next_review_ns = now_ns + _REVIEW_INTERVAL_NS
            with self._lock:
                waiting = [job for job in self._waiting if not job.is_taken]
            for job in self._admission.hopeless(waiting, now_ns):
                self._refuse(job, no_room("", job.deadline.timeout_s))

    def _deliver(self) -> None:
        self._delivery_is_due = False
        now_ns = self._clock_ns()
        runs = [self._finished.popleft() for _ in range(len(self._finished))]
        for jobs, (result, *_), cpu_ns in runs:
            if isinstance(result, RunResult):
                if not jobs[0].is_own:
                    self._admission.note_run(jobs, result.run_ns, now_ns)
                if self.brief_runs:
                    self.brief_runs.note_run(jobs, cpu_ns)
        steps, self.after_pause = self.after_pause or (), None
        with self._lock:
            waited_ns = now_ns - self._waiting[0].queued_ns if drop_taken(self._waiting) else 0
        pause_s = min(waited_ns / 1e9 * _PAUSE_SHARE_OF_WAIT, _MAX_PAUSE_S)
        if pause_s >= _MIN_PAUSE_S:
            self._delivery_is_due = True
            self._loop.call_later(pause_s, self._deliver)
            self.after_pause = None if self.brief_runs and self.brief_runs.keys else []
        for step in steps:
            self._at_end_of_turn(step)
        self._settle(runs)
        self._review()

    def _settle(self, runs: Iterable[Finished]) -> None:
        by_owner: dict[Callable[[list[Job]], None], list[Job]] = {}
        for jobs, outcomes, cpu_ns in runs:
            rows = 0
            for job, outcome in zip(jobs, outcomes, strict=True):
                rows += job.rows * job.count
                if on_done := job.on_done:
                    job.on_done, job.outcome = None, outcome
                    self._release(job)
                    by_owner.setdefault(on_done, []).append(job)
            if isinstance(outcomes[0], RunResult) and not jobs[0].is_own:
                self.statistics.add_run(rows, outcomes[0].run_ns)
                if self.on_run:
                    self.on_run(jobs, cpu_ns, outcomes[0].started_ns + outcomes[0].run_ns)
                for job in jobs if self.on_answered else ():
                    if self.on_answered and job.count == 1 and job.inputs:
                        self.on_answered(job)
        for on_done, own_jobs in by_owner.items():
            on_done(own_jobs)
            for job in own_jobs:
                job.forget()

    # The rest is for the lanes' threads.

    def _run_lane(self, session: Session | Lane) -> None:
        has_backlog = False  # The job for which a lane starts has not waited.
        while self._run_next(session, has_backlog):
            has_backlog = True
        if self._is_closing:
            self._loop.call_soon_threadsafe(self._lane_ended.set)

    def _run_next(self, session: Session | Lane, has_backlog: bool) -> bool:
        """False once nothing waits, and the slot has been given back."""
        merging = self.merging
        with self._lock:
            if merging and merging.max_delay_ns:
                self._wait_for_company(merging)
            if not drop_taken(self._waiting):
                self._free_slots.append(session)
                return False
            now_ns = self._clock_ns()
            if has_backlog:
                self._pass_over_the_late(now_ns)
            jobs = take(self._waiting, merging)
            run, requests = Run(len(jobs), now_ns), [job.inputs for job in jobs]
            run.control.is_crowded = self.slot_count - len(self._free_slots) >= self._crowded_from
            for job in jobs:
                job.run = run
        self._in_thread.run(session, merging and merging.merger, run, jobs, requests)
        return True

    def _run_again(self, job: Job) -> Run | None:
        with self._lock:
            job.run = Run(1, self._clock_ns()) if job.on_done else None
            return job.run

    def _pass_over_the_late(self, now_ns: int) -> None:
        """Refuses the oldest jobs if their time would end during a run, and others wait.

        Otherwise, after one slow run, each next one is of jobs that are just as late.
        """
        waiting = self._waiting
        while waiting[0].deadline.at_ns < now_ns + waiting[0].expected[1]:
            late = waiting.popleft()
            if not drop_taken(waiting):
                waiting.append(late)
                return
            late.is_taken = True
            self._finish(Finished([late], [no_room("", late.deadline.timeout_s)], 0))

    def _wait_for_company(self, merging: Merging) -> None:
        while drop_taken(self._waiting) and not self._waiting[0].runs_alone:
            left_ns = self._waiting[0].queued_ns + merging.max_delay_ns - self._clock_ns()
            rows = sum(job.rows * job.count for job in self._waiting if not job.is_taken)
            if left_ns <= 0 or rows >= merging.max_rows:
                return
            self._job_arrived.wait(left_ns / 1e9)

    def _finish(self, finished: Finished) -> None:
        self._finished.append(finished)
        if not self._delivery_is_due:
            self._delivery_is_due = True
            self._loop.call_soon_threadsafe(self._deliver)
