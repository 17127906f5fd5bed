"""Runs jobs that were chosen together: merged if they can be, and otherwise one by one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnxserve.core.errors import ServeError
from onnxserve.core.tensors import Value
from onnxserve.runtime.session import Session
from onnxserve.scheduling.job import Job, Run, RunResult
from onnxserve.scheduling.merging import Merger, RowCountMismatch, require_rows


class Finished(NamedTuple):
    jobs: Sequence[Job]
    outcomes: Sequence[RunResult | Exception]
    cpu_ns: int  # Which, unlike the time on a clock, other threads and processes cannot disturb.


@dataclass(frozen=True, slots=True)
class Runner:
    execute: Callable[..., dict[str, Value]]  # Calls its first argument with the others.
    finish: Callable[[Finished], None]
    on_mismatch: Callable[[str], None]
    run_again: Callable[[Job], Run | None]  # After a merged run has failed; None if nobody waits.
    clock_ns: Callable[[], int]
    cpu_clock_ns: Callable[[], int]
    on_start: Callable[[Sequence[Job]], None] | None

    def run(
        self,
        session: Session,
        merger: Merger | None,
        run: Run,
        jobs: Sequence[Job],
        requests: Sequence[Mapping[str, Value]],
    ) -> None:
        """`requests` are the jobs' inputs: a caller who leaves takes its job's own along."""
        finished = self._try(session, merger, run, jobs, requests)
        if len(finished.outcomes) == len(jobs):
            self.finish(finished)
            return
        # Running the members alone shows whose fault that was.
        for job, inputs in zip(jobs, requests, strict=True):
            if own_run := self.run_again(job):
                self.finish(self._try(session, None, own_run, [job], [inputs]))

    def _try(
        self,
        session: Session,
        merger: Merger | None,
        run: Run,
        jobs: Sequence[Job],
        requests: Sequence[Mapping[str, Value]],
    ) -> Finished:
        """A failure has one outcome, whatever the number of jobs."""
        first, started_ns, started_cpu_ns = jobs[0], self.clock_ns(), self.cpu_clock_ns()
        if self.on_start:
            self.on_start(jobs)
        try:
            if merger and len(jobs) > 1:
                extents = [job.extent for job in jobs if job.extent]
                merged = merger.merge(requests, extents)
                outputs = self.execute(session.run, merged, first.output_names, run.control)
                shares = merger.split(outputs, extents)
            else:
                shares = [self.execute(session.run, requests[0], first.output_names, run.control)]
                if first.count > 1 and first.extent:
                    require_rows(shares[0], first.extent.rows)
        except Exception as error:
            if isinstance(error, RowCountMismatch):
                self.on_mismatch(str(error))
            # Its traceback would hold this frame, and so the inputs, in a cycle.
            kept = error.with_traceback(None) if isinstance(error, ServeError) else error
            return Finished(jobs, [kept], 0)
        finally:
            run.is_over = True
        cpu_ns = self.cpu_clock_ns() - started_cpu_ns
        # The server's own runs are the probe's timings.
        run_ns = cpu_ns if first.is_own and cpu_ns else self.clock_ns() - started_ns
        return Finished(jobs, [RunResult(own, started_ns, run_ns) for own in shares], cpu_ns)
