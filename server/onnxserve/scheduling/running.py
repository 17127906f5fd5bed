"""Runs jobs that were chosen together: merged if they can be, and otherwise one by one."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnxserve.core.errors import ServeError
from onnxserve.core.tensors import Value
from onnxserve.runtime.session import Session
from onnxserve.scheduling.job import Job, Run, RunResult
from onnxserve.scheduling.merging import Merger, RowCountMismatch


class Finished(NamedTuple):
    jobs: Sequence[Job]
    outcomes: Sequence[RunResult | Exception]
    cpu_ns: int  # Which, unlike the time on a clock, other threads and processes cannot disturb.


@dataclass(frozen=True, slots=True)
class Runner:
    execute: Callable[..., dict[str, Value]]  # Calls its first argument with the others.
    finish: Callable[[Finished], None]
    on_mismatch: Callable[[str], None]
    lock: threading.Lock  # The scheduler's.
    clock_ns: Callable[[], int]

    def run(
        self,
        session: Session,
        merger: Merger | None,
        jobs: Sequence[Job],
        requests: Sequence[Mapping[str, Value]],
    ) -> None:
        """`requests` are the jobs' inputs: a caller who leaves takes its job's own along."""
        if (
            merger is None
            or len(jobs) == 1
            or not self._run_merged(session, merger, jobs, requests)
        ):
            for job, inputs in zip(jobs, requests, strict=True):
                self._run_alone(session, job, inputs)

    def _run_merged(
        self,
        session: Session,
        merger: Merger,
        jobs: Sequence[Job],
        requests: Sequence[Mapping[str, Value]],
    ) -> bool:
        """False if it failed. Running the members alone then shows whose fault that was."""
        run, started_ns, started_cpu_ns = jobs[0].run, self.clock_ns(), time.thread_time_ns()
        assert run is not None
        try:
            tickets = [job.ticket for job in jobs if job.ticket]
            merged = merger.merge(requests, tickets)
            outputs = self.execute(session.run, merged, jobs[0].output_names, run.control)
            shares = merger.split(outputs, tickets)
        except RowCountMismatch as mismatch:
            self.on_mismatch(str(mismatch))
            return False
        except Exception:
            return False
        finally:
            run.is_over = True
        run_ns = self.clock_ns() - started_ns
        pairs = zip(jobs, shares, strict=True)
        results = [RunResult(own, started_ns - job.queued_ns, run_ns) for job, own in pairs]
        self.finish(Finished(jobs, results, time.thread_time_ns() - started_cpu_ns))
        return True

    def _run_alone(self, session: Session, job: Job, inputs: Mapping[str, Value]) -> None:
        assert job.run is not None
        if job.run.is_over:  # It was merged, and that failed.
            with self.lock:
                if job.reply is None:
                    return
                job.run = Run(1)
        run, started_ns, started_cpu_ns = job.run, self.clock_ns(), time.thread_time_ns()
        outcome: RunResult | Exception
        try:
            outputs = self.execute(session.run, inputs, job.output_names, run.control)
            cpu_ns = time.thread_time_ns() - started_cpu_ns
            # The server's own runs are the probe's timings.
            run_ns = cpu_ns if job.form is None and cpu_ns else self.clock_ns() - started_ns
            outcome = RunResult(outputs, started_ns - job.queued_ns, run_ns)
        except Exception as error:
            # Its traceback would hold this frame, and so the inputs, in a cycle.
            outcome = error.with_traceback(None) if isinstance(error, ServeError) else error
            cpu_ns = 0
        run.is_over = True
        self.finish(Finished((job,), (outcome,), cpu_ns))
