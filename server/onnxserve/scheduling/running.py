"""Runs jobs that were chosen together: merged if they can be, and otherwise one by one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnxserve.core.errors import GpuLost, without_frames
from onnxserve.core.tensors import Value
from onnxserve.runtime.lane import Lane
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
        session: Session | Lane,
        merger: Merger | None,
        run: Run,
        jobs: Sequence[Job],
        requests: Sequence[Mapping[str, Value]],
    ) -> None:
        """`requests` are the jobs' inputs: a caller who leaves takes its job's own along."""
        attempt: Callable[..., Finished] = self._try_on_lane if type(session) is Lane else self._try
        finished = attempt(session, merger, run, jobs, requests)
        if len(finished.outcomes) == len(jobs):
            self.finish(finished)
            return
        # Running the members alone shows whose fault that was.
        for job, inputs in zip(jobs, requests, strict=True):
            if own_run := self.run_again(job):
                self.finish(attempt(session, None, own_run, [job], [inputs]))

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
            return Finished(jobs, [self._kept(error)], 0)
        finally:
            run.is_over = True
        cpu_ns = self.cpu_clock_ns() - started_cpu_ns
        # The server's own runs are the probe's timings.
        run_ns = cpu_ns if first.is_own and cpu_ns else self.clock_ns() - started_ns
        return Finished(jobs, [RunResult(own, started_ns, run_ns) for own in shares], cpu_ns)

    def _try_on_lane(
        self,
        lane: Lane,
        merger: Merger | None,
        run: Run,
        jobs: Sequence[Job],
        requests: Sequence[Mapping[str, Value]],
    ) -> Finished:
        """As `_try`. A failure has no outcome if the jobs, or the filler, are to be told apart."""
        first, inputs = jobs[0], requests[0]
        extents = [job.extent for job in jobs if job.extent]
        if merger and merger.steps and not (extents or first.runs_alone):
            extents = list(filter(None, [merger.extent(inputs, first.output_names)]))
        rows, is_merged = first.rows if first.is_own else 0, False
        if merger and extents:
            rows = merger.rounded_rows(inputs, extents)
            is_merged = rows > extents[0].rows
        try:
            lane.require_usable()
            if self.on_start:
                self.on_start(jobs)
            if first.is_own and lane.gpu:  # The first run of a shape is no measure of the next.
                self.execute(lane.run, inputs, first.output_names, run.control, rows)
            started_ns, started_cpu_ns = self.clock_ns(), self.cpu_clock_ns()
            if merger and is_merged:
                inputs = merger.merge_into(lane.arrays_for, requests, extents, rows)
            shares = [self.execute(lane.run, inputs, first.output_names, run.control, rows)]
            if merger and is_merged:
                shares = merger.split(shares[0], extents, rows)
            elif first.count > 1 and first.extent:
                require_rows(shares[0], first.extent.rows)
        except Exception as error:
            kept = self._kept(error)
            is_final = not is_merged or isinstance(error, GpuLost)
            return Finished(jobs, [kept] * len(jobs) if is_final else [], 0)
        finally:
            run.is_over = True
        cpu_ns, run_ns = self.cpu_clock_ns() - started_cpu_ns, self.clock_ns() - started_ns
        if lane.gpu:  # The work is done elsewhere, so the thread's own time says little.
            cpu_ns = run_ns
        if first.is_own:
            lane.warm_rows.add(rows)
            run_ns = cpu_ns or run_ns
        return Finished(jobs, [RunResult(own, started_ns, run_ns) for own in shares], cpu_ns)

    def _kept(self, error: Exception) -> Exception:
        if isinstance(error, RowCountMismatch):
            self.on_mismatch(str(error))
        return without_frames(error)
